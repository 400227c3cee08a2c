"""A parsed GGUF header and its tensor table. It keeps its original bytes so that a writer can reuse them."""

import struct
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from endmark.formats.gguf.values import ByteOrder, Value

F32, F16, BF16 = FLOAT_TYPES = (0, 1, 30)
# ggml type id: (values per block, bytes per block).
_BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 36),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8),
    29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36),
    41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Innermost dimension first, as ggml counts."""
    type: int
    offset: int
    """Counted from the start of the data."""

    @property
    def size(self) -> int | None:
        """The length of its data, or None for a quantization that this release does not know."""
        if self.type not in _BLOCKS:
            return None
        values, size = _BLOCKS[self.type]
        return prod(self.shape) // values * size


class TensorData(NamedTuple):
    shape: tuple[int, ...]
    type: int
    data: bytes


MAGIC = b"GGUF"
PREAMBLE_SIZE = 24


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class Field(NamedTuple):
    value: Value
    encoded: tuple[bytes, ...]
    """Key, type and value as the file has them, in the pieces in which they were read."""


class Header(NamedTuple):
    version: int
    order: ByteOrder
    fields: Mapping[str, Field]
    tensors: tuple[Tensor, ...]
    tensor_table: bytes
    alignment: int
    table_end: int
    file_size: int

    @property
    def pieces(self) -> list[bytes]:
        """The header's own bytes, up to the end of the tensor table."""
        return self.with_fields([field.encoded for field in self.fields.values()])

    def with_fields(self, fields: list[tuple[bytes, ...]]) -> list[bytes]:
        preamble = MAGIC + struct.pack(self.order + "IQQ", self.version, len(self.tensors), len(fields))
        return [preamble, *(piece for encoded in fields for piece in encoded), self.tensor_table]

    @property
    def data_start(self) -> int:
        """Where the padding ends. A file without tensors may end before that."""
        return min(aligned(self.table_end, self.alignment), self.file_size)
