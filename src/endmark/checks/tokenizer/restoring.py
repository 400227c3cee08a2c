"""Patches that give a GGUF its source's tokens, types, merges and scores. Each is empty where the source cannot."""

from array import array
from collections.abc import Collection, Sequence
from typing import TypeVar

from endmark.checks.model import ResolvedModel
from endmark.contract.merges import merge_order
from endmark.contract.tokenizer import Tokenizer
from endmark.contract.vocabulary import TokenType
from endmark.contract.vocabulary_diff import PADDING
from endmark.engines.llama_cpp.tokenization import array_under
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import set_integers
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.strings import Strings
from endmark.formats.gguf.values import Value, ValueType
from endmark.text import counted

_T = TypeVar("_T")
_LOWEST_SCORE = -1e9
# A source is taken for the origin of a file without tokens only if it fills nearly all the rows.
_LEAST_SHARE_OF_ROWS = 0.9


def _needed(model: ResolvedModel) -> Tokenizer:
    return model.needed.tokenizer or Tokenizer()


def _array(key: str, data: object, item_type: ValueType, shown: str) -> Patch:
    return Patch(key, Value(ValueType.ARRAY, data, item_type), f"{key} = {shown}")


def merges(model: ResolvedModel) -> tuple[Patch, ...]:
    if (needed := _needed(model).merges) is None:
        return ()
    return (_array(keys.MERGES, needed, ValueType.STRING, f"the source's {len(needed):,}"),)


def scores(model: ResolvedModel) -> tuple[Patch, ...]:
    needed, size = _needed(model), len(model.vocabulary)
    values = array("f", [_LOWEST_SCORE]) * size
    if needed.scores is not None:
        values[: len(needed.scores)] = array("f", needed.scores[:size])
    elif needed.merges is not None:
        for rank, token in enumerate(merge_order(needed.merges, model.vocabulary)):
            values[token] = -rank
    else:
        return ()
    return (_array(keys.SCORES, values, ValueType.FLOAT32, "the source's"),)


def charsmap(model: ResolvedModel) -> tuple[Patch, ...]:
    table = _needed(model).charsmap
    return (_array(keys.CHARSMAP, array("B", table), ValueType.UINT8, "the source's"),) if table else ()


def types(model: ResolvedModel, tokens: Collection[int] | None = None) -> tuple[Patch, ...]:
    """For `tokens`, or else for all."""
    source, vocabulary = _needed(model).vocabulary, model.vocabulary
    if source is None or (tokens is None and not _is_complete(model)):
        return ()
    values = [kind if 0 <= kind < 1 << 31 else TokenType.UNDEFINED for kind in vocabulary.types]
    values += [TokenType.NORMAL] * (len(vocabulary) - len(values))
    for token in range(len(vocabulary)) if tokens is None else tokens:
        values[token] = _type_in_source(model, token)
    shown = "" if tokens is None else f" for {vocabulary.describe_all(tokens)}"
    return (set_integers(keys.TOKEN_TYPES, values, f"= the source's{shown}"),)


def _is_complete(model: ResolvedModel) -> bool:
    return model.source is not None and model.source.tokens.complete


def _type_in_source(model: ResolvedModel, token: int) -> int:
    source = _needed(model).vocabulary
    if source is None or token not in source:
        is_padding = token not in model.vocabulary or PADDING.fullmatch(model.vocabulary.text(token))
        return TokenType.UNUSED if is_padding else TokenType.USER_DEFINED
    is_turn_token = source.type(token) == TokenType.USER_DEFINED and token in _needed(model).control_tokens
    return TokenType.CONTROL if is_turn_token else source.type(token)


def tokens(model: ResolvedModel, wrong: Collection[int] = (), size: int | None = None) -> tuple[Patch, ...]:
    """The source's texts at the `wrong` ids and at any new ones. The list is truncated or padded to `size`."""
    source, old = _needed(model).vocabulary, model.vocabulary
    size = size or model.metadata.embedding_rows or max(len(old), max(wrong, default=-1) + 1)
    if not len(old):
        size = size or max(len(old.types), len(source or ()))
        if not _is_complete(model) or not _LEAST_SHARE_OF_ROWS * size <= len(source or ()):
            return ()
    changed = [*(token for token in wrong if token < min(size, len(old))), *range(len(old), size)]
    if changed and (source is None or (size > len(old) and not _is_complete(model))):
        return ()
    texts, kinds = _resized(old.tokens, size, b""), _resized(old.types, size, TokenType.NORMAL)
    for token in changed:
        texts[token] = (source.tokens[token] if source and token in source else b"") or b"[PAD%d]" % token
        if token < len(old) or token >= len(old.types):
            kinds[token] = _type_in_source(model, token)
    if len(set(texts)) < len(texts) - texts.count(b""):
        return ()  # The source has one of these texts at another id.
    shown = f"{counted(len(changed), 'token')} from the source" if changed else f"the first {size:,}"
    patches = [_array(keys.TOKENS, Strings.of(texts), ValueType.STRING, shown)]
    if all(0 <= kind < 1 << 31 for kind in kinds):
        patches.append(set_integers(keys.TOKEN_TYPES, kinds, "to match"))
    if (old_scores := array_under(model.metadata, keys.SCORES)) is not None and len(old_scores) != size:
        patches.append(_array(keys.SCORES, _resized(old_scores, size, _LOWEST_SCORE), ValueType.FLOAT32, "to match"))
    return tuple(patches)


def _resized(values: Sequence[_T], size: int, filler: _T) -> list[_T]:
    return [*values[:size], *[filler] * (size - len(values))]
