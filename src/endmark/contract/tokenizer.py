"""How text becomes ids, and where two tokenizers differ."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, get_args

from endmark.contract import merges, vocabulary_diff
from endmark.contract.merges import Merges
from endmark.contract.pre_tokenization import Pieces, PreTokenizer, readable, split_differences
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.contract.vocabulary_diff import TokenFault
from endmark.text import excerpt

BYTE_LEVEL = "byte-level BPE"
SENTENCEPIECE = "SentencePiece BPE"
UNIGRAM = "Unigram"
WORDPIECE = "WordPiece"

Setting: TypeAlias = Literal["space_prefix", "squeezes_spaces", "lowercases", "strips_accents", "composes", "charsmap"]
TokenizerPart: TypeAlias = (
    Literal["kind", "pre_tokenizer", "ignores_merges", "merges", "scores", "unknown", "space_after_special", "rewrite"]
    | Setting
    | TokenFault
)

# For each setting, a text and what it becomes with the setting and without.
_SETTINGS: dict[Setting, tuple[str, str, str]] = {
    "space_prefix": ("Hello", " Hello", "Hello"),
    "squeezes_spaces": ("a  b", "a b", "a  b"),
    "lowercases": ("Paris", "paris", "Paris"),
    "strips_accents": ("café", "cafe", "café"),
    "composes": ("cafe\u0301", "café", "cafe\u0301"),
    "charsmap": ("ﬁne\tＡ", "fine A", "ﬁne\tＡ"),
}
# Their `text` names a value, such as `id 17`, and is not a text to tokenize.
_ABOUT_A_VALUE = ("kind", "scores", "unknown", *get_args(TokenFault))
PLAIN_TEXT = "It is Cold at 5 past, they say."
"""A normalizer that changes this changes nearly every input."""


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """None stands for a setting that the kind does not have. If anything else is None, the whole is `Unknown`."""

    kind: str | None = None
    vocabulary: Vocabulary | None = None
    """Spelled as in a GGUF. A source's has the type UNUSED at the ids of which it says nothing."""
    control_tokens: frozenset[int] = frozenset()
    """Tokens that count as CONTROL whatever their type."""
    unknown: int | None = None
    """The id of the unknown token."""
    names_unknown: bool = True
    """False where that id is only an engine's default, or a source has it where the converter does not look."""
    pre_tokenizer: PreTokenizer | None = None
    ignores_merges: bool | None = None
    merges: Merges | None = field(default=None, repr=False)
    scores: Sequence[float] | None = field(default=None, repr=False, hash=False)
    space_prefix: bool | None = None
    space_after_special: bool | None = None
    """Whether the space prefix comes again after each special token."""
    squeezes_spaces: bool | None = None
    lowercases: bool | None = None
    strips_accents: bool | None = None
    composes: bool | None = None
    """Whether a letter and its accent become one character (NFC)."""
    charsmap: bytes | None = field(default=None, repr=False)
    """SentencePiece's table of replacements."""
    rewrite: tuple[str, str] | None = None
    """A text, and what a source's normalizer makes of it beyond the settings above."""
    contradiction: str | None = None
    """How a source's pre-tokenizer contradicts its own vocabulary. It is then not used as evidence."""
    is_source: bool = False


class Mismatch(NamedTuple):
    """One way in which two tokenizers give other ids, with a text that shows it."""

    part: TokenizerPart
    text: str = ""
    needed: Pieces = ()
    applied: Pieces = ()
    tokens: tuple[int, ...] = ()
    is_slight: bool = False
    """It affects few inputs, and a faithful conversion has it too."""

    def quoted(self, pieces: Pieces) -> str:
        """One of the two sides, safe to print."""
        shown = "|".join(pieces)
        forms = {unicodedata.normalize("NFC", "|".join(side)) for side in (self.needed, self.applied)}
        if len(forms) == 1:
            shown = shown.encode("ascii", "backslashreplace").decode()  # They would look the same.
        return f'"{excerpt(shown)}"'

    def in_words(self, pieces: Pieces) -> str:
        """What the tokenizer that gives `pieces` does, as the rest of a sentence."""
        if self.part in _ABOUT_A_VALUE:
            return f"has {self.quoted(pieces)} for {excerpt(self.text)}"
        return f'tokenizes "{excerpt(self.text)}" as {self.quoted(pieces)}'


@lru_cache(maxsize=4)
def _mismatches(needed: Tokenizer, applied: Tokenizer) -> tuple[Mismatch, ...]:
    if needed.kind and applied.kind and needed.kind != applied.kind:
        # llama.cpp has no Unigram that falls back on bytes, so the converter writes such a model as BPE.
        has_bytes = needed.vocabulary is not None and needed.vocabulary.holds("<0x00>")
        is_nearest = (needed.kind, applied.kind) == (UNIGRAM, SENTENCEPIECE) and has_bytes
        return (Mismatch("kind", "the tokenizer type", (needed.kind,), (applied.kind,), is_slight=is_nearest),)
    return (*_tokens(needed, applied), *_pieces(needed, applied), *_settings(needed, applied))


def mismatches(needed: Tokenizer | None, applied: Tokenizer | None) -> tuple[Mismatch, ...]:
    """Several engines read a file alike, and a repair checks many times, so the last few answers are kept."""
    if needed is None or applied is None or needed == applied:
        return ()
    if applied.is_source and not needed.is_source:
        return ()  # A source is the reference, and is never judged by a GGUF that was made from it.
    found = _mismatches(needed, applied)
    is_conversion = needed.is_source and not applied.is_source
    return found if is_conversion else tuple(each._replace(is_slight=False) for each in found)


def _tokens(needed: Tokenizer, applied: Tokenizer) -> Iterator[Mismatch]:
    if needed.vocabulary is None or applied.vocabulary is None:
        return
    faults = vocabulary_diff.faults(
        needed.vocabulary, applied.vocabulary, needed.control_tokens, applied.control_tokens
    )
    for fault, tokens in faults.items():
        # Fine-tunes rename special tokens and leave some without an embedding row.
        # Unigram's added tokens are never converted.
        is_usual = fault in ("renamed", "beyond") or (fault == "absent" and needed.kind == UNIGRAM)
        wanted, actual = (_entry(side, tokens[0], fault) for side in (needed.vocabulary, applied.vocabulary))
        yield Mismatch(fault, f"id {tokens[0]}", (wanted,), (actual,), tokens, is_slight=is_usual)
    if needed.unknown is not None and applied.unknown is not None and needed.unknown != applied.unknown:
        is_slight = not (needed.names_unknown or applied.names_unknown)
        ids = (needed.unknown, applied.unknown)
        yield Mismatch("unknown", "unknown text", (f"id {ids[0]}",), (f"id {ids[1]}",), ids, is_slight)


def _entry(vocabulary: Vocabulary, token: int, fault: TokenFault) -> str:
    if token not in vocabulary:
        return ""
    if fault not in ("not_whole", "mistyped"):
        return vocabulary.text(token)
    kind = vocabulary.type(token)
    return TokenType(kind).name if 0 <= kind < len(TokenType) else f"type {kind}"


def _pieces(needed: Tokenizer, applied: Tokenizer) -> Iterator[Mismatch]:
    if (vocabulary := applied.vocabulary) is not None:
        yield from _pre_tokenization(needed, applied, vocabulary)
    if needed.merges is not None and applied.merges is not None:
        if ways := merges.first_other_merge(needed.merges, applied.merges, applied.kind == BYTE_LEVEL):
            yield Mismatch("merges", "".join(ways[0]), *ways)
    elif vocabulary is not None and applied.scores is not None and (pair := _misranked(needed, applied, vocabulary)):
        yield _score_mismatch(needed, applied.scores, vocabulary, pair)


def _pre_tokenization(needed: Tokenizer, applied: Tokenizer, vocabulary: Vocabulary) -> Iterator[Mismatch]:
    if (
        needed.pre_tokenizer
        and applied.pre_tokenizer
        and (found := split_differences(needed.pre_tokenizer, applied.pre_tokenizer, vocabulary))
    ):
        wanted, actual = (tuple(map(readable, way)) for way in (found[0].needed, found[0].applied))
        yield Mismatch("pre_tokenizer", found[0].text, wanted, actual)
    one_ignores_merges = {needed.ignores_merges, applied.ignores_merges} == {True, False}
    if one_ignores_merges and needed.merges and (parts := merges.unreachable(needed.merges, vocabulary)):
        word = "".join(parts)
        yield Mismatch("ignores_merges", word, *(((word,), parts) if needed.ignores_merges else (parts, (word,))))


def _score_mismatch(
    needed: Tokenizer, scores: Sequence[float], vocabulary: Vocabulary, tokens: tuple[int, ...]
) -> Mismatch:
    texts = tuple(map(vocabulary.text, tokens))
    if needed.scores is None:
        actual = " = ".join(texts) if scores[tokens[0]] == scores[tokens[1]] else " < ".join(texts)
        return Mismatch("scores", "the order", (" > ".join(texts),), (actual,), tokens)
    wanted, actual = (f"{side[tokens[0]]:g}" for side in (needed.scores, scores))
    return Mismatch("scores", f"the score of {texts[0]}", (wanted,), (actual,), tokens)


def _misranked(needed: Tokenizer, applied: Tokenizer, vocabulary: Vocabulary) -> tuple[int, ...]:
    assert applied.scores is not None
    if needed.scores is not None:
        ordinary = needed.vocabulary or vocabulary
        return merges.first_other_score(needed.scores, applied.scores, vocabulary, ordinary)
    if needed.merges is not None:
        return merges.first_out_of_order(needed.merges, applied.scores, vocabulary)
    return ()


def _settings(needed: Tokenizer, applied: Tokenizer) -> Iterator[Mismatch]:
    for setting, (text, changed, unchanged) in _SETTINGS.items():
        wanted, actual = getattr(needed, setting), getattr(applied, setting)
        if wanted is None or actual is None or wanted == actual:
            continue
        # SentencePiece squeezes spaces by default, which a tokenizer.json that was made of it may leave out.
        is_slight = setting == "squeezes_spaces" and not wanted
        ways = (changed, unchanged) if wanted else (unchanged, changed)
        yield Mismatch(setting, text, ways[:1], ways[1:], is_slight=is_slight)
    if (
        needed.space_prefix
        and applied.space_prefix
        and {needed.space_after_special, applied.space_after_special} == {True, False}
    ):
        ways = ("<s> Hello", "<s>Hello") if needed.space_after_special else ("<s>Hello", "<s> Hello")
        yield Mismatch("space_after_special", "<s>Hello", ways[:1], ways[1:], is_slight=True)
    if needed.rewrite and applied.vocabulary is not None and needed.rewrite != applied.rewrite:
        text, rewritten = needed.rewrite
        yield Mismatch("rewrite", text, (rewritten,), (text,), is_slight=text != PLAIN_TEXT)
