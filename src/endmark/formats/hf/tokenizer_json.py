"""Describes a source's tokenizer as a `Tokenizer`, so that it can be compared with what an engine does."""

import binascii
import unicodedata
from array import array
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from operator import itemgetter

from endmark.contract.pre_tokenization import TEXTS, PreTokenizer, readable
from endmark.contract.tokenizer import BYTE_LEVEL, PLAIN_TEXT, SENTENCEPIECE, UNIGRAM, WORDPIECE, Tokenizer
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.formats.gguf.strings import Strings
from endmark.formats.hf import steps
from endmark.formats.hf.encoding import Encoding
from endmark.formats.hf.files import Files, Node, read_text
from endmark.formats.hf.sentencepiece import read_sentencepiece
from endmark.formats.hf.steps import StepOutput, StepsCannotRun
from endmark.formats.hf.tokens import SourceTokens

_TWO_WORDS, _TWO_SPACES, _CAPITAL, _ACCENT, _DECOMPOSED = "a b", "a  b", "A", "é", "cafe\u0301"
# What a normalizer may change, the most common first.
_NORMALIZED = (PLAIN_TEXT, _TWO_SPACES, " a ", "a\nb\tc", "café", _DECOMPOSED, "ﬁ ½ Ａ", "“it’s” ``so''")
_TEXTS = (*TEXTS, *_NORMALIZED, _TWO_WORDS, _CAPITAL, _ACCENT)
_SPACE_SYMBOLS = {"▁": "a SentencePiece", "Ġ": "a byte-level"}
_CONTRADICTION_RATIO = 3


def read_tokenizer(
    files: Files, folder: str, tokenizer_json: Node, config: Node, tokens: SourceTokens, encoding: Encoding
) -> tuple[Tokenizer, str | None]:
    """The tokenizer as far as it can be determined, and the reason if that is only in part."""
    known = Tokenizer(
        vocabulary=_vocabulary(tokens) if tokens.texts else None,
        names_unknown=bool(tokens.text_of("unk")),
        is_source=True,
    )
    if not tokenizer_json:
        return _without_tokenizer_json(files, folder, known, config, tokens, encoding)
    try:
        normalizers, pre_tokenizers = (
            steps.flattened(tokenizer_json["normalizer"]),
            steps.flattened(tokenizer_json["pre_tokenizer"]),
        )
        if not normalizers and not pre_tokenizers:
            return known, "tokenizer.json has no normalizer or pre-tokenizer"
        outputs = steps.run(
            [step.value for step in normalizers if step["type"].value != "Precompiled"],
            [_without_space_prefix(step) for step in pre_tokenizers],
            _TEXTS,
        )
    except StepsCannotRun as error:
        return _from_bert_settings(known, config, tokens, encoding) or known, f"tokenizer.json {error}"
    model, two_words = tokenizer_json["model"], "".join(outputs[_TWO_WORDS].result)
    if contradiction := _contradiction(two_words, tokens):
        return replace(known, contradiction=contradiction), "tokenizer.json contradicts itself"
    if tokens.model_type == "WordPiece":
        return _wordpiece(known, model, config, tokens, encoding, outputs), None
    if tokens.model_type == "Unigram" and "▁" in two_words:
        return _unigram(_with_space_prefix(known, pre_tokenizers, config, outputs), model, normalizers, outputs), None
    is_plain_bpe = tokens.model_type == "BPE" and not model["end_of_word_suffix"].value
    if is_plain_bpe and "▁" in two_words:
        known = replace(
            _with_space_prefix(known, pre_tokenizers, config, outputs),
            kind=SENTENCEPIECE,
            merges=_merges(model["merges"]),
        )
        original = read_sentencepiece(files, folder)
        return replace(known, scores=original.scores if original else None, rewrite=_rewrite(outputs)), None
    if is_plain_bpe and "Ġ" in two_words:
        return _byte_level(known, model, pre_tokenizers, outputs)
    return known, "tokenizer.json is of a kind that llama.cpp supports only as a special case for certain models"


def _contradiction(two_words: str, tokens: SourceTokens) -> str | None:
    """Describe the conflict if the pre-tokenizer writes a space as `▁` and the vocabulary as `Ġ`, or the reverse.

    `two_words` is the pre-tokenizer's output for two words with a space between them.
    """
    for written, in_vocabulary in permutations(_SPACE_SYMBOLS):
        if written in two_words and in_vocabulary not in two_words and in_vocabulary in tokens.ids:
            starts = Counter(text[:1] for text in tokens.texts.values())
            if starts[in_vocabulary] > _CONTRADICTION_RATIO * starts[written]:
                return (
                    f"tokenizer.json has {_SPACE_SYMBOLS[written]} pre-tokenizer, which writes a space as "
                    f'"{written}", over {_SPACE_SYMBOLS[in_vocabulary]} vocabulary, '
                    f'whose tokens have "{in_vocabulary}" for it'
                )
    return None


def _without_tokenizer_json(
    files: Files, folder: str, known: Tokenizer, config: Node, tokens: SourceTokens, encoding: Encoding
) -> tuple[Tokenizer, str | None]:
    if bert := _from_bert_settings(known, config, tokens, encoding):
        return bert, None
    if "Ġ" in tokens.ids and (lines := read_text(files, folder + "merges.txt")):
        merges = [line for line in lines.split("\n") if line and not line.startswith("#version")]
        known = replace(known, kind=BYTE_LEVEL, merges=Strings.of([merge.encode(errors="replace") for merge in merges]))
    elif (original := read_sentencepiece(files, folder)) and original.is_bpe:
        space_prefix = _unless_contradicted(original.space_prefix, config["add_prefix_space"])
        return replace(known, kind=SENTENCEPIECE, scores=original.scores, space_prefix=space_prefix), None
    return known, "the source has no tokenizer.json"


def _from_bert_settings(known: Tokenizer, config: Node, tokens: SourceTokens, encoding: Encoding) -> Tokenizer | None:
    """A WordPiece tokenizer by the settings of its BertNormalizer, for a source whose normalizer cannot be run."""
    if (normalizer := encoding.normalizer) is None or tokens.model_type != "WordPiece":
        return None
    strips_accents = normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
    known = replace(known, kind=WORDPIECE, unknown=tokens.ids.get(tokens.text_of("unk") or "[UNK]"))
    return _with_case_and_accents(known, config, encoding, normalizer.lowercase, strips_accents)


def _with_case_and_accents(
    known: Tokenizer, config: Node, encoding: Encoding, lowercases: bool, strips_accents: bool
) -> Tokenizer:
    """Decide whether a source lowercases text and strips accents, given what its normalizer does.

    Each is unknown where tokenizer_config.json says the opposite. sentence-transformers may also lowercase text
    itself, before the tokenizer sees it.
    """
    confirmed = _unless_contradicted(lowercases, config["do_lower_case"])
    return replace(
        known,
        lowercases=encoding.lowercases or confirmed,
        strips_accents=None if confirmed is None else _unless_contradicted(strips_accents, config["strip_accents"]),
    )


def _unless_contradicted(value: bool, stated: Node) -> bool | None:
    """`value`, or None if tokenizer_config.json states the opposite.

    transformers obeys that file, and others do not.
    """
    return value if not isinstance(stated.value, bool) or stated.value == value else None


def _without_space_prefix(step: Node) -> object:
    return step.value | {"add_prefix_space": False} if step["type"].value == "ByteLevel" else step.value


def _byte_level(
    known: Tokenizer, model: Node, pre_tokenizers: list[Node], outputs: Mapping[str, StepOutput]
) -> tuple[Tokenizer, str | None]:
    pieces = tuple(outputs[text].pieces for text in TEXTS)
    keeps_all = all(readable("".join(split)) == text for split, text in zip(pieces, TEXTS, strict=True))
    adds_space = any(step["type"].value == "ByteLevel" and step["add_prefix_space"].value for step in pre_tokenizers)
    known = replace(
        known,
        kind=BYTE_LEVEL,
        pre_tokenizer=PreTokenizer(seen=pieces) if keeps_all else None,
        ignores_merges=model["ignore_merges"].get(bool, False),
        merges=_merges(model["merges"]),
        space_prefix=adds_space or outputs[_TWO_WORDS].normalized.startswith(" "),
    )
    why_not = None if keeps_all else "tokenizer.json has a pre-tokenizer that drops or adds text"
    return replace(known, rewrite=_rewrite(outputs)), why_not


def _with_space_prefix(
    known: Tokenizer, pre_tokenizers: list[Node], config: Node, outputs: Mapping[str, StepOutput]
) -> Tokenizer:
    """The space prefix is a Prepend normalizer, or Metaspace with `add_prefix_space` or `prepend_scheme`."""
    has_prefix = "".join(outputs[_TWO_WORDS].result).startswith("▁")
    only_first = any(step["prepend_scheme"].value == "first" for step in pre_tokenizers)
    return replace(
        known,
        space_prefix=_unless_contradicted(has_prefix, config["add_prefix_space"]),
        space_after_special=not only_first,
    )


def _unigram(known: Tokenizer, model: Node, normalizers: list[Node], outputs: Mapping[str, StepOutput]) -> Tokenizer:
    try:
        scores = array("f", map(itemgetter(1), model["vocab"].require(list)))
    except (IndexError, TypeError, OverflowError) as error:
        raise model["vocab"].wrong("a list of [token, score] pairs") from error
    tables = [step["precompiled_charsmap"] for step in normalizers if step["type"].value == "Precompiled"]
    try:
        charsmap = b64decode(tables[0].get(str, "")) if tables else None
    except (binascii.Error, ValueError) as error:
        raise tables[0].wrong("base64") from error
    known = replace(
        known,
        kind=UNIGRAM,
        scores=scores,
        charsmap=charsmap or None,
        squeezes_spaces=outputs[_TWO_SPACES].result == outputs[_TWO_WORDS].result,
        composes=True if any(step["type"].value == "NFC" for step in normalizers) else None,
        unknown=model["unk_id"].require(int) if model["unk_id"] else None,
    )
    # Compare only plain text: the GGUF's precompiled charsmap may do the same to rarer characters.
    return replace(known, rewrite=_rewrite(outputs, [PLAIN_TEXT]))


def _wordpiece(
    known: Tokenizer,
    model: Node,
    config: Node,
    tokens: SourceTokens,
    encoding: Encoding,
    outputs: Mapping[str, StepOutput],
) -> Tokenizer:
    lowercases = outputs[_CAPITAL].normalized.islower()
    strips_accents = unicodedata.normalize("NFC", outputs[_ACCENT].normalized) != _ACCENT
    known = replace(known, kind=WORDPIECE, unknown=tokens.ids.get(model["unk_token"].get(str, "")))
    return _with_case_and_accents(known, config, encoding, lowercases, strips_accents)


def _rewrite(outputs: Mapping[str, StepOutput], texts: Sequence[str] = _NORMALIZED) -> tuple[str, str] | None:
    """The first of `texts` that the normalizer changes, and what it becomes."""
    prefix = " " if outputs[_TWO_WORDS].normalized.startswith(("▁", " ")) else ""
    for text in texts:
        if (result := outputs[text].normalized.replace("▁", " ").removeprefix(prefix)) != text:
            return text, result
    return None


def _merges(node: Node) -> Strings | None:
    """Older files have `"a b"` for each, and newer ones `["a", "b"]`."""
    if not node:
        return None
    merges = node.require(list)
    try:
        if set(map(type, merges)) == {list} and set(map(len, merges)) == {2}:
            merges = list(map(" ".join, merges))
        return Strings.of(list(map(str.encode, merges)))
    except (TypeError, UnicodeError) as error:
        raise node.wrong("a list of pairs of tokens") from error


def _vocabulary(tokens: SourceTokens) -> Vocabulary:
    """The tokens with the texts and the types that llama.cpp's converter would write."""
    size = max(tokens.texts) + 1
    texts = [""] * size
    types = array("i", [TokenType.UNUSED]) * size
    is_wordpiece = tokens.model_type == "WordPiece"
    normal = TokenType.NORMAL
    for token, text in tokens.texts.items():
        texts[token] = (text[2:] if text.startswith("##") else "▁" + text) if is_wordpiece else text
        is_byte = text.startswith("<0x") and text.endswith(">") and len(texts[token]) == len("<0x00>")
        types[token] = TokenType.BYTE if is_byte else normal
    for token in tokens.added:
        types[token] = tokens.gguf_type_of_added(token)
        if types[token] == TokenType.CONTROL:
            texts[token] = tokens.texts[token]
        elif not is_wordpiece:
            texts[token] = texts[token].replace("▁", " ")
    return Vocabulary([text.encode(errors="replace") for text in texts], types)
