"""What becomes of an input that is too long. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from endmark.serve.errors import Refusal


@dataclass(frozen=True)
class Room:
    tokens: int
    """The most that the model gets of an input. A longer one is truncated, unless it is refused."""
    refused_above: int | None
    cuts_start: bool
    truncated: set[int] = field(default_factory=set)
    """The indexes of the request's inputs that have been truncated."""

    def refuses(self, length: int) -> bool:
        return self.refused_above is not None and length > self.refused_above

    def cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(0, len(ids) - length) :] if self.cuts_start else ids[:length]

    def check(self, length: int, fixed: int, field: str, index: int) -> None:
        """Notes an input that must be truncated, or refuses it. `fixed` of its tokens cannot be left out."""
        if self.refuses(length):
            raise self.too_long(f"{field} {index} has {length} tokens", field)
        if length <= self.tokens:
            return
        if fixed > self.tokens:
            raise Refusal(f"{field} {index} cannot be cut to {self.tokens} tokens, as {fixed} go around it", field)
        self.truncated.add(index)

    def too_long(self, what: str, field: str) -> Refusal:
        return Refusal(f'{what}, past the limit of {self.refused_above}; "truncate": true truncates it', field)

    def fitted(self, ids: list[int], start: Sequence[int], end: Sequence[int], field: str, index: int) -> list[int]:
        """`ids`, cut between `start` and `end` if they are too many."""
        self.check(len(ids), len(start) + len(end), field, index)
        if len(ids) <= self.tokens:
            return ids
        middle = ids[len(start) : len(ids) - len(end)]
        return [*start, *self.cut(middle, self.tokens - len(start) - len(end)), *end]


def cut_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that `tokenizers` leaves a pair with: the longer gives way first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
