"""GGUF arrays of strings, such as tokens and merges. They make up nearly all of a header."""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from io import BytesIO
from itertools import chain

from endmark.formats.gguf.values import ByteOrder

_LENGTH_SIZE = 8
_PIECE_SIZE = 1 << 18


class Strings:
    """An encoded array of strings, split into items only when they are asked for."""

    def __init__(self, pieces: Sequence[bytes], count: int, order: ByteOrder) -> None:
        self.pieces = pieces
        self._count = count
        self.order = order

    @classmethod
    def of(cls, items: Sequence[bytes]) -> "Strings":
        lengths = map(struct.Struct("<Q").pack, map(len, items))
        return cls([b"".join(chain.from_iterable(zip(lengths, items, strict=True)))], len(items), "<")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Strings) or len(self) != len(other):
            return False
        if self.order != other.order:
            return self.items == other.items
        return self is other or b"".join(self.pieces) == b"".join(other.pieces)

    def __hash__(self) -> int:
        return self._count

    def __contains__(self, item: object) -> bool:
        return item in self.items

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.items)

    @cached_property
    def items(self) -> list[bytes]:
        return read_strings(BytesIO(b"".join(self.pieces)).read, self._count, self.order, split=True).items


def read_strings(take: Callable[[int], bytes], count: int, order: ByteOrder, split: bool) -> Strings:
    """Read `count` strings in large pieces, without reading past the last one.

    Each remaining string has at least its length field, so it is always safe to `take` that many bytes. With `split`,
    the items are extracted in the same pass.
    """
    length_field = struct.Struct(order + "Q")
    pieces: list[bytes] = []
    items: list[bytes] = []
    rest = b""  # The start of a length field that the last piece ended in.
    remaining = count
    while remaining:
        pieces.append(take(min(remaining * _LENGTH_SIZE - len(rest), _PIECE_SIZE)))
        window = rest + pieces[-1]
        if split:
            end = _split(window, length_field, items)
            remaining = count - len(items)
        else:
            end, skipped = _skip(window, length_field)
            remaining -= skipped
        rest = window[end:]
        if end > len(window):  # The last string goes on beyond this piece.
            pieces.append(take(end - len(window)))
            if split:
                items[-1] += pieces[-1]
    strings = Strings(pieces, count, order)
    if split:
        strings.items = items
    return strings


def _split(window: bytes, length_field: struct.Struct, items: list[bytes]) -> int:
    """Append each string whose length field is in `window`. Returns where the last ends, which may be beyond it."""
    length_at, last_field = length_field.unpack_from, len(window) - _LENGTH_SIZE
    end = 0
    while end <= last_field:
        start = end + _LENGTH_SIZE
        end = start + length_at(window, end)[0]
        items.append(window[start:end])
    return end


def _skip(window: bytes, length_field: struct.Struct) -> tuple[int, int]:
    """Like `_split`, but only counts the strings. Returns where the last ends, and their number."""
    length_at, last_field = length_field.unpack_from, len(window) - _LENGTH_SIZE
    end = skipped = 0
    while end <= last_field:
        end += _LENGTH_SIZE + length_at(window, end)[0]
        skipped += 1
    return end, skipped


def reread_strings(take: Callable[[int], bytes], known: Strings, split: bool) -> Strings:
    """Read as many strings as `known` has, and give back `known` itself if they are the same.

    While the bytes agree, `read_strings` would take pieces of the same sizes, so it can carry on from them.
    """
    taken: deque[bytes] = deque()
    for piece in known.pieces:
        taken.append(take(len(piece)))
        if taken[-1] != piece:
            return read_strings(lambda size: taken.popleft() if taken else take(size), len(known), known.order, split)
    return known
