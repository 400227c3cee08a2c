"""Splits a template's output into the special tokens that it spells and the text between them."""

from typing import NamedTuple

from endmark.contract.vocabulary import SPECIAL_TOKEN_SHAPE, Vocabulary
from endmark.formats.template import probes

_LONGEST_SPECIAL_TOKEN = 80
# What matters lies next to a message. The bound keeps a hostile template's output cheap.
_REACH = 2000


class Piece(NamedTuple):
    text: str
    token: int | None = None
    is_special: bool = False
    """If this is set and `token` is None, it is spelled like a special token but is not in the vocabulary."""


class TemplateScanner:
    def __init__(self, vocabulary: Vocabulary, bos: int | None, eos: int | None) -> None:
        self._vocabulary = vocabulary
        whole = {
            text: token
            for text, token in vocabulary.matched_whole.items()
            if text.strip() and len(text) <= _LONGEST_SPECIAL_TOKEN
            if vocabulary.is_control(token) or not text.strip().isalnum()
        }
        self._special: dict[str, int | None] = {**whole, probes.BOS: bos, probes.EOS: eos}
        self._starts = {text[0] for text in self._special}
        self._lengths = sorted({len(text) for text in self._special}, reverse=True)

    def split(self, text: str) -> list[Piece]:
        """The pieces of `text`, without the white space around them."""
        text = text[:_REACH]
        pieces: list[Piece] = []
        start = position = 0
        while position < len(text):
            if special := self._special_at(text, position):
                pieces += [Piece(text[start:position].strip()), special]
                start = position = position + len(special.text)
            else:
                position += 1
        return [piece for piece in [*pieces, Piece(text[start:].strip())] if piece.text]

    def _special_at(self, text: str, position: int) -> Piece | None:
        if known := self._known_at(text, position):
            return known
        shaped = SPECIAL_TOKEN_SHAPE.match(text, position)
        if not shaped:
            return None
        token = self._vocabulary.find(shaped[0])
        if token is None and any(self._known_at(text, inner) for inner in range(position + 1, shaped.end())):
            return None
        return Piece(shaped[0], token, is_special=True)

    def _known_at(self, text: str, position: int) -> Piece | None:
        if text[position] in self._starts:
            for length in self._lengths:
                if (candidate := text[position : position + length]) in self._special:
                    return Piece(candidate, self._special[candidate], is_special=True)
        return None


def text_between(output: str, after: str, before: str | None = None) -> str:
    """The text from the last `after` to `before` or the end; empty if they do not come in that order."""
    end = len(output) if before is None else output.rfind(before)
    start = output.rfind(after, 0, max(end, 0))
    return "" if start < 0 else output[start + len(after) : end]
