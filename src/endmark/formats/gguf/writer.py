"""Encodes an edited GGUF header. Every key that is not edited keeps its bytes and its position."""

from collections.abc import Iterable, Sequence
from math import lcm

from endmark.formats.gguf.header import Header, aligned
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.values import encode_field, string

# With its 11 letters the empty field takes 31 bytes, so it fits any gap that the usual alignment of 32 leaves.
FILLER = "endmark.pad"


def encode_header(header: Header, patches: Iterable[Patch]) -> list[bytes]:
    """The pieces of everything that goes before the tensor data, padding included."""
    fields = {key: field.encoded for key, field in header.fields.items()}
    for patch in patches:
        if patch.value is None:
            fields.pop(patch.key, None)
        else:
            fields[patch.key] = (encode_field(patch.key, patch.value, header.order),)
    pieces = header.with_fields(list(fields.values()))
    size = sum(map(len, pieces))
    is_padded = header.file_size > header.table_end or header.tensors
    return [*pieces, bytes(aligned(size, header.alignment) - size if is_padded else 0)]


def encode_to_fit(header: Header, patches: Sequence[Patch], block: int) -> bytes:
    """Encode a header for a repair in place: as long as the old one, or longer by whole file system blocks.

    GGUF allows no gap before the tensor data, so the key `endmark.pad` takes up the slack.
    """
    *pieces, padding = encode_header(header, [*patches, Patch(FILLER, None, "")])
    size = sum(map(len, pieces))
    if size + len(padding) == header.data_start or header.file_size == header.data_start:
        return b"".join([*pieces, padding])
    size += len(encode_field(FILLER, string(""), header.order))
    target = header.data_start + aligned(max(0, size - header.data_start), lcm(block, header.alignment))
    return b"".join(encode_header(header, [*patches, Patch(FILLER, string(" " * (target - size)), "")]))
