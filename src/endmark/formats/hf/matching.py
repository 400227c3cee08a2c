"""Matches the tokens of a source model to those of a GGUF by their text, and tells if the vocabularies differ."""

import re
from typing import TYPE_CHECKING, NamedTuple

from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.formats.hf.tokens import SourceToken
from endmark.formats.kinship import Kinship, Proof
from endmark.text import excerpt

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

# Fine-tunes rename or add a few tokens; another model's vocabulary differs nearly everywhere.
TOLERATED_SHARE = 0.02
_PADDING_TOKEN = re.compile(r"\[PAD\d+\]")
_OF_A_FOLDER = Proof(Kinship.OWN)


class MatchedSource(NamedTuple):
    """A source whose tokens can be looked up in the model's vocabulary."""

    source: "Source"
    vocabulary: Vocabulary
    named: bool
    """Whether the user named it with --source, or it was looked up and proved to be the GGUF's own.

    One that only lies beside the GGUF never changes the model's kind.
    """
    proof: Proof = _OF_A_FOLDER
    found: str = ""
    """If it was looked up: its name, and how it was found."""
    withheld: "Source | None" = None
    """For a relative: all of it, whereas `source` has only what a relative is evidence for."""

    @property
    def is_trusted(self) -> bool:
        """Whether it may overrule a setting that a fine-tune could have changed."""
        return self.proof.kinship is Kinship.OWN or (self.named and self.proof.kinship is Kinship.UNPROVED)

    def by_text(self, text: str | None) -> int | None:
        return None if text is None else self.token(SourceToken(self.source.tokens.ids.get(text), text))

    def by_id(self, token: int) -> int | None:
        return self.token(SourceToken(token, self.source.tokens.texts.get(token)))

    def token(self, wanted: SourceToken) -> int | None:
        token, text = wanted
        if token is not None and token in self.vocabulary:
            held = self.vocabulary.text(token)
            if text is None or _same(text, held) or _PADDING_TOKEN.fullmatch(held):
                return token
        return None if text is None else self.vocabulary.find(text)

    def is_special(self, source_id: int) -> bool:
        """Whether an id in a config file names a special token, and is not left over from another model."""
        token = self.by_id(source_id)
        if token is None:
            return False
        tokens = self.source.tokens
        is_added_special = source_id in tokens.added and not self.vocabulary.is_plain_text(token)
        return self.vocabulary.is_control(token) or tokens.added.get(source_id, False) or is_added_special


def vocabulary_mismatch(source: "Source", vocabulary: Vocabulary, rows: int = 0) -> str | None:
    """Why `source` cannot be the origin of `vocabulary`, or None if it can.

    If the GGUF has more embedding `rows` or token types than tokens, its token list was truncated. The missing
    tokens then do not count as differences.
    """
    tokens, lost = source.tokens, range(len(vocabulary), max(rows, len(vocabulary.types)))
    if not len(vocabulary) and not (lost and tokens.complete):
        return None
    if not tokens.complete:
        return _partial_mismatch(source, vocabulary)
    expected = source.tokenizer.vocabulary.tokens if source.tokenizer.vocabulary else ()
    suspects = [token for token, (a, b) in enumerate(zip(expected, vocabulary.tokens, strict=False)) if a != b]
    suspects += range(len(vocabulary), len(expected))
    ordinary = (token for token in suspects if token in tokens.texts and token not in tokens.added)
    differing = [t for t in ordinary if t not in lost and not _has_at_id(vocabulary, t, tokens.texts[t])]
    unknown = sum(
        vocabulary.type(token) == TokenType.NORMAL and vocabulary.is_plain_text(token)
        for token in range(len(vocabulary))
        if token not in tokens.texts
    )
    if len(differing) + unknown <= TOLERATED_SHARE * (len(tokens.texts) - len(tokens.added)):
        return None
    sizes = f"it has {len(tokens.texts):,} tokens and the GGUF {len(vocabulary):,}"
    if not differing or (first := min(differing)) not in vocabulary:
        return sizes
    theirs, ours = excerpt(tokens.texts[first]), excerpt(vocabulary.text(first))
    return (
        f'{sizes}, of which {len(differing):,} differ; id {first} is "{theirs}" in the source and "{ours}" in the GGUF'
    )


def why_not_its_base(base: "Source", fine_tune: "Source") -> str | None:
    """A fine-tune may add any number of tokens, and keeps nearly all of its base's."""
    ours, theirs = fine_tune.tokens, base.tokens
    ordinary = [token for token in theirs.texts if token not in theirs.added] if ours.complete else []
    differing = [token for token in ordinary if ours.texts.get(token) != theirs.texts[token]]
    if len(differing) <= TOLERATED_SHARE * len(ordinary):
        return None
    return f'{len(differing):,} of its tokens differ, such as "{excerpt(theirs.texts[differing[0]])}" ({differing[0]})'


def has_same_ids(source: "Source", vocabulary: Vocabulary) -> bool:
    """Whether the source's tokenizer can stand in for the GGUF's. Special tokens may have been renamed."""
    tokens = source.tokens
    return all(
        _has_at_id(vocabulary, token, text) or (tokens.added.get(token) and token in vocabulary)
        for token, text in tokens.texts.items()
    )


def _partial_mismatch(source: "Source", vocabulary: Vocabulary) -> str | None:
    texts = source.tokens.texts
    if 2 * sum(_has_at_id(vocabulary, token, text) for token, text in texts.items()) < len(texts):
        return "most of its added tokens are not in the GGUF under the same ids"
    size = source.sizes.get("vocab_size", len(vocabulary))
    if abs(size - len(vocabulary)) > max(1024, TOLERATED_SHARE * size):
        return f"it has {size:,} tokens and the GGUF {len(vocabulary):,}"
    return None


def _has_at_id(vocabulary: Vocabulary, token: int, text: str) -> bool:
    return token in vocabulary and (_same(text, held := vocabulary.text(token)) or bool(_PADDING_TOKEN.fullmatch(held)))


def _same(text: str, held: str) -> bool:
    """Whether a source's token equals a GGUF's, allowing for how the converter rewrites it.

    It writes WordPiece's `##x` as `x` and `x` as `▁x`, and some `▁` as spaces.
    """
    if text == held:
        return True
    wordpiece = text[2:] if text.startswith("##") else "▁" + text
    return held == wordpiece or text.replace("▁", " ") == held.replace("▁", " ")
