"""Arrays of strings, which are nearly all of a header and nearly all the time spent reading one."""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from io import BytesIO
from itertools import chain, repeat
from typing import NamedTuple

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
    """Read `count` strings in large pieces, and not one byte after them.

    Every string still to come has a length field, so that many bytes can always be taken.
    """
    length_field = struct.Struct(order + "Q")
    pieces: list[bytes] = []
    items: list[bytes] = []
    rest = b""
    remaining = count
    while remaining:
        pieces.append(take(min(remaining * _LENGTH_SIZE - len(rest), _PIECE_SIZE)))
        window = rest + pieces[-1]
        begun, missing, rest = _split(window, length_field, items) if split else _skip(window, length_field)
        remaining -= begun
        if missing:
            pieces.append(take(missing))
            if split:
                items[-1] += pieces[-1]
    strings = Strings(pieces, count, order)
    if split:
        strings.items = items
    return strings


class _Walk(NamedTuple):
    begun: int
    """How many strings have their length in the window."""
    missing: int
    """The bytes by which the last of them runs past it."""
    rest: bytes
    """The start of a length that the window cuts in two."""


def _split(window: bytes, length_field: struct.Struct, items: list[bytes]) -> _Walk:
    """Add the window's strings to `items`. This is the hot spot, so a run of short strings takes no step in Python."""
    read, before = BytesIO(window).read, len(items)
    lengths = map(_short_lengths(length_field.format).__getitem__, map(read, repeat(_LENGTH_SIZE)))
    while True:
        try:
            items.extend(map(read, lengths))
        except KeyError as other:
            (field,) = other.args
        if len(field) < _LENGTH_SIZE:
            break
        items.append(read(min(length_field.unpack(field)[0], len(window))))
    (length,) = length_field.unpack_from(window, len(window) - len(field) - len(items[-1]) - _LENGTH_SIZE)
    return _Walk(len(items) - before, length - len(items[-1]), field)


@cache
def _short_lengths(layout: str) -> dict[bytes, int]:
    return {struct.pack(layout, length): length for length in range(256)}


def _skip(window: bytes, length_field: struct.Struct) -> _Walk:
    length_at = length_field.unpack_from
    begun = end = 0
    with suppress(struct.error, OverflowError):
        for begun in range(len(window)):  # noqa: B007
            end += _LENGTH_SIZE + length_at(window, end)[0]
    return _Walk(begun, max(end - len(window), 0), window[end:])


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
