"""One training sequence. It is searched as text, because a role header has other ids in every context."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, compress, pairwise

from endmark.contract.pre_tokenization import BYTE_OF
from endmark.contract.vocabulary import TokenType, Vocabulary

IGNORED_LABEL = -100


class RowSource(Enum):
    MESSAGES = auto()
    """endmark rendered it with the chat template that will be served."""
    PROMPT_AND_COMPLETION = auto()
    TEXT = auto()
    """A trainer may still append EOS to it."""
    IDS = auto()
    """Exactly what the model is trained on."""


@dataclass(slots=True)
class Row:
    name: str
    """Such as `line 12`."""
    source: RowSource
    text: bytes
    ids: Sequence[int] = ()
    """Empty if the text was not tokenized. Every special token that it spells is then whole, and in the loss."""
    labels: Sequence[int] = ()
    starts: Sequence[int] = ()
    """Where each token starts in `text`, and then where the last one ends."""
    is_truncated: bool | None = False
    """None where the limit on a row's length is unknown."""
    is_chunk: bool = False
    """Whether packing may have started and ended it in the middle of an example."""

    def index_at(self, offset: int) -> int:
        return bisect_right(self.starts, offset) - 1

    def has_loss(self, start: int, end: int) -> bool:
        """Whether a token that starts in this part of the text is in the loss. The first token is never predicted."""
        if not self.ids:
            return True
        labels = self.labels[max(1, bisect_left(self.starts, start)) : bisect_left(self.starts, end)]
        return labels.count(IGNORED_LABEL) < len(labels)


class Spellings(dict[int, bytes]):
    """The bytes that each token stands for."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.is_byte_level = vocabulary.holds("Ġ") and not vocabulary.holds("<0x0A>")

    def __missing__(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        text = vocabulary.text(token) if token in vocabulary else f"[id {token}]"
        if text in vocabulary.matched_whole or token not in vocabulary:
            spelled = text.encode()
        elif self.is_byte_level:
            spelled = bytes(map(BYTE_OF.__getitem__, text)) if BYTE_OF.keys() >= {*text} else text.encode()
        elif vocabulary.type(token) == TokenType.BYTE or text.startswith("<0x"):
            spelled = _as_byte(text)
        else:
            spelled = text.replace("▁", " ").encode()
        self[token] = spelled
        return spelled

    def row(
        self, name: str, source: RowSource, ids: Sequence[int], labels: Sequence[int], is_truncated: bool | None
    ) -> Row:
        pieces = list(map(self.__getitem__, ids))
        starts = list(accumulate(map(len, pieces), initial=0))
        return Row(name, source, b"".join(pieces), ids, labels, starts, is_truncated)


def _as_byte(text: str) -> bytes:
    try:
        return bytes.fromhex(text[3:-1])
    except ValueError:
        return text.encode()


def sequences(
    ids: Sequence[int], attention_mask: Sequence[int] | None, position_ids: Sequence[int] | None, pad: int | None
) -> Iterator[slice]:
    """The examples in one row of a batch, without the padding around them.

    Packing marks where each starts by a position of 0, or by a higher number in the attention mask. A 0 within that
    mask is no padding: a collator that masks by id puts one on every EOS.
    """
    mask = attention_mask or [1] * len(ids)
    attended = list(compress(range(len(ids)), mask))
    if not attended:
        return
    starts = {attended[0], attended[-1] + 1}
    if max(mask) > 1:
        starts.update(index for before, index in pairwise(attended) if mask[before] != mask[index])
    if position_ids:
        starts.update(index for index in attended if not position_ids[index])
    for first, last in pairwise(sorted(starts)):
        if ids[first] != pad or ids[first:last].count(pad) < last - first:
            yield slice(first, last)
