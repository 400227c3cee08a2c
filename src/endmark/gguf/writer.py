"""Encodes an edited header. Whatever the edits do not name keeps its bytes and its place."""

import struct
from collections.abc import Iterable

from endmark.gguf.header import MAGIC, Header, aligned
from endmark.gguf.metadata import Edit
from endmark.gguf.values import encode_field


def encode_header(header: Header, edits: Iterable[Edit]) -> bytes:
    """Everything that goes before the tensor data, padding included."""
    fields = {key: field.encoded for key, field in header.fields.items()}
    for edit in edits:
        if edit.value is None:
            fields.pop(edit.key, None)
        else:
            fields[edit.key] = (encode_field(edit.key, edit.value, header.order),)
    preamble = MAGIC + struct.pack(header.order + "IQQ", header.version, len(header.tensors), len(fields))
    pieces = [preamble, *(piece for encoded in fields.values() for piece in encoded), header.tensor_table]
    size = sum(map(len, pieces))
    if header.file_size > header.table_end or header.tensors:
        pieces.append(bytes(aligned(size, header.alignment) - size))
    return b"".join(pieces)
