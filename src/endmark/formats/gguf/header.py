"""A parsed GGUF header, which keeps its original bytes so that a writer can reuse them."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from endmark.formats.gguf.tensors import Tensor
from endmark.formats.gguf.values import ByteOrder, Value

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
