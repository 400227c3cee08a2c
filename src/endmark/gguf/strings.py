"""Arrays of strings, which are nearly all of a header and nearly all the time spent reading one."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from endmark.gguf.values import ByteOrder

_LENGTH_SIZE = 8


class Strings:
    """An encoded array of strings, split into items only when they are asked for."""

    def __init__(self, pieces: Sequence[bytes], count: int, order: ByteOrder) -> None:
        self.pieces = pieces
        self._count = count
        self._order = order

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.items)

    @cached_property
    def items(self) -> list[bytes]:
        encoded = b"".join(self.pieces)
        length_at = struct.Struct(self._order + "Q").unpack_from
        items = []
        end = 0
        for _ in range(self._count):
            start = end + _LENGTH_SIZE
            end = start + length_at(encoded, end)[0]
            items.append(encoded[start:end])
        return items


def read_strings(take: Callable[[int], bytes], count: int, order: ByteOrder) -> Strings:
    """Read `count` strings in a few large pieces, and not one byte after them.

    Every string still to come has a length field, so that many bytes can be taken at once.
    """
    length_at = struct.Struct(order + "Q").unpack_from
    pieces: list[bytes] = []
    window = b""
    position = 0
    remaining = count
    while missing := position + remaining * _LENGTH_SIZE - len(window):
        pieces.append(take(missing))
        window, position = window[position:] + pieces[-1], max(0, position - len(window))
        walked = 0
        try:
            for walked in range(remaining):  # noqa: B007
                position += _LENGTH_SIZE + length_at(window, position)[0]
            walked = remaining
        except (struct.error, OverflowError):
            pass  # The next length lies past the window.
        remaining -= walked
    return Strings(pieces, count, order)
