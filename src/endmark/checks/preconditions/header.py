"""A GGUF header that an engine refuses to load, or that makes it abort."""

import struct
from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.findings import ABORTS, WILL_NOT_LOAD, Problem, Rule, choose_token
from endmark.checks.model import ResolvedModel
from endmark.checks.pooling import TOKENIZER_ATTENTION
from endmark.checks.preconditions import key_types, tokenizer_model, vocabulary
from endmark.checks.preconditions.unloadable import state_of, unloadable
from endmark.checks.token_keys import candidates, fill_to_load, is_used, refill, refill_or_remove
from endmark.checks.tokenizer import restoring
from endmark.contract.compare import Comparison
from endmark.contract.tokenizer import UNIGRAM, WORDPIECE
from endmark.engines.llama_cpp.tokenization import MODEL_OF_KIND, array_under, is_encoder, needs_merges
from endmark.engines.llama_cpp.vocab import LlamaVocab, load_vocab
from endmark.engines.profile import EngineView, UnknownTokenizer
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import remove, set_flag
from endmark.formats.gguf.values import ValueType
from endmark.text import excerpt

ID_OUT_OF_RANGE = Rule("""id-out-of-range: A key names a token id that is outside the vocabulary.
    llama.cpp falls back on its default, and transformers fails to load the tokenizer. The repair gives the key its
    token if the model uses it, and otherwise removes the key. It is a warning for a key that llama.cpp does not need,
    such as `padding_token_id`.""")
FLAG_ABORTS = Rule("""flag-aborts: `add_bos_token`, `add_eos_token` or `add_sep_token` adds a token that has no id.
    llama.cpp aborts on the first input. The repair sets the id where only one token can be meant, and sets the flag to
    false where the model has no such token.""")
_PREPEND_SCHEMES = ("never", "first", "always")


def check_loading(model: ResolvedModel, view: EngineView, comparison: Comparison) -> Iterator[Problem]:
    if isinstance(view.failure, UnknownTokenizer):
        yield tokenizer_model.unknown_type(model)
    if (vocab := view.llama_vocab) is None:
        # An engine without defaults fails on any such id.
        for key in _keys_out_of_range(model, view.id_keys):
            yield _out_of_range(model, key, WILL_NOT_LOAD)
        return
    # The tokenizer type decides which other keys are needed, so it is repaired first.
    yield from tokenizer_model.wrong_type(model, comparison)
    checks_tokenizer = comparison.applied.tokenizer is not None and not comparison.of("tokenizer.kind")
    yield from vocabulary.wrong_row_count(model) if checks_tokenizer else ()
    yield from key_types.wrong_types(model, vocab, checks_tokenizer)
    yield from _refused_values(model, vocab) if checks_tokenizer else ()
    yield from _aborting_flags(model, vocab)
    yield from vocabulary.refused_tokens(model, comparison)
    for key in _keys_out_of_range(model, view.id_keys):
        if model.metadata.values[key].type is ValueType.UINT32:  # Otherwise its type is the finding.
            matters = is_used(model, key) or (key in keys.EOS_KEYS and model.generates)
            yield replace(_out_of_range(model, key, "the key is ignored"), severity="error" if matters else "warning")
    yield from _absent_causal_key(model, vocab)


def load_failure(model: ResolvedModel, engine: str) -> str | None:
    """Why the engine cannot run the GGUF at all, if it cannot."""
    problems = () if model.is_hf_folder else check_loading(model, model.view(engine), model.compared_with(engine))
    return next((problem.evidence for problem in problems if problem.summary in (WILL_NOT_LOAD, ABORTS)), None)


def _keys_out_of_range(model: ResolvedModel, id_keys: tuple[str, ...]) -> list[str]:
    return [key for key in id_keys if model.metadata.integer(key) is not None and model.metadata.token(key) is None]


def _out_of_range(model: ResolvedModel, key: str, summary: str) -> Problem:
    size = len(model.vocabulary)
    evidence = f"{key} is {model.metadata.integer(key)}, but the {size:,} tokens have the ids 0 to {size - 1}"
    return Problem(
        ID_OUT_OF_RANGE, summary, evidence, choose_token(key), patches=refill_or_remove(model, key), topic=key
    )


def _refused_values(model: ResolvedModel, vocab: LlamaVocab) -> Iterator[Problem]:
    metadata, size, tokenizer_type = model.metadata, len(model.vocabulary), model.metadata.text(keys.TOKENIZER_MODEL)
    if vocab.tokenizer.is_bpe and keys.MERGES not in metadata.values and needs_merges(metadata):
        yield unloadable(keys.MERGES, "is absent", restoring.merges(model))
    if (scores := array_under(metadata, keys.SCORES)) is not None and len(scores) < size:
        yield unloadable(
            keys.SCORES, f"has {len(scores):,} entries for {size:,} tokens", key_types.scores(model, vocab)
        )
    if tokenizer_type == MODEL_OF_KIND[UNIGRAM] and _is_charsmap_truncated(model):
        yield unloadable(keys.CHARSMAP, "is truncated", restoring.charsmap(model))
    # llama.cpp parses the digits of each BYTE token's `<0xAB>` as it loads, and WordPiece has no such tokens.
    for token in model.vocabulary.byte_tokens:
        if tokenizer_type == MODEL_OF_KIND[WORDPIECE] or len(model.vocabulary.tokens[token]) < len("<0x"):
            cause = f"has BYTE for {model.vocabulary.describe(token)}, which is not a byte"
            yield unloadable(keys.TOKEN_TYPES, cause, restoring.types(model))
            break
    schemes, scheme = _PREPEND_SCHEMES[: 2 if vocab.tokenizer.is_bpe else 3], metadata.values.get(keys.PREPEND_SCHEME)
    is_read = keys.PREPEND_SCHEME in vocab.build.settings
    if is_read and scheme and scheme.type is ValueType.STRING and scheme.data not in schemes:
        cause = f"{state_of(metadata, keys.PREPEND_SCHEME)}, but must be one of {', '.join(schemes)}"
        yield unloadable(keys.PREPEND_SCHEME, cause, (remove(keys.PREPEND_SCHEME),) if model.source else ())
    count, rows = metadata.values.get(keys.SEGMENT_COUNT), key_types.segment_rows(model)
    if rows and (count is None or (count.type is ValueType.UINT32 and count.data != rows)):
        cause = f"is {count.data if count else 'absent'}, but {keys.SEGMENT_EMBEDDINGS} has {rows} rows"
        yield unloadable(keys.SEGMENT_COUNT, cause, key_types.segment_count(model))
    # Builds up to b9222 refuse such a default. Later ones go without the token, and abort if they need it.
    for key, default in {**vocab.tokenizer.ids, **vocab.tokenizer.other_ids}.items():
        if default >= size and metadata.token(key) is None:
            cause = f"names no token, and its default, {default}, lies outside the {size:,} tokens"
            yield unloadable(key, cause, fill_to_load(model, key), choose_token(key))


def _is_charsmap_truncated(model: ResolvedModel) -> bool:
    """The table starts with the size of its first part, and must have a second."""
    if (table := array_under(model.metadata, keys.CHARSMAP)) is None:
        return False
    order = ">" if model.metadata.big_endian else "<"
    return not (len(table) > 4 and struct.unpack_from(order + "I", table)[0] + 4 < len(table))


def _aborting_flags(model: ResolvedModel, vocab: LlamaVocab) -> Iterator[Problem]:
    always = vocab.always_adds_tokens
    pairs = [(keys.ADD_BOS, keys.BOS), (keys.ADD_SEP, keys.SEP) if always else (keys.ADD_EOS, keys.EOS)]
    if not always and model.kind == "reranker" and not model.needed.prompt:
        pairs.append((keys.ADD_SEP, keys.SEP))
    for flag, key in pairs if vocab.tokenizer.adds_tokens != "never" else ():
        if key in vocab.ids or not (always or flag in vocab.flags):
            continue
        added, cleared = model.prefix if key == keys.BOS else model.suffix, (set_flag(flag, False),)
        is_unwanted = (added.is_verified and not added.tokens) or not candidates(model, key)
        after = load_vocab(model.metadata.edited(cleared), vocab.build)
        yield Problem(
            FLAG_ABORTS,
            ABORTS,
            f"{key} names no token, but {'WordPiece always adds it' if always else f'{flag} is true'}",
            choose_token(key),
            patches=cleared if is_unwanted and not always and after and flag not in after.flags else refill(model, key),
            explains=("prefix",) if key == keys.BOS and flag in vocab.flags else (),
            topic=key,
        )


def _absent_causal_key(model: ResolvedModel, vocab: LlamaVocab) -> Iterator[Problem]:
    metadata, key = model.metadata, model.metadata.key(keys.CAUSAL)
    if key not in metadata.values and is_encoder(metadata) and metadata.is_whole_model:
        yield Problem(
            TOKENIZER_ATTENTION,
            WILL_NOT_LOAD
            if vocab.build.needs_causal_key
            else "the file runs, but lacks a key that b5649 and older builds need,",
            f"{excerpt(key)} is absent",
            patches=(set_flag(key, False),),
            severity="error" if vocab.build.needs_causal_key else "warning",
        )
