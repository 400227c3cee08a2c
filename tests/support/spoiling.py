"""Copies of a GGUF's header with some keys changed, written quickly."""

from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.reader import read_header
from endmark.formats.gguf.values import Value, ValueType
from endmark.formats.gguf.writer import encode_header

PREFIX = "tokenizer.ggml."


def strings(items):
    return Value(
        ValueType.ARRAY, [item if isinstance(item, bytes) else item.encode() for item in items], ValueType.STRING
    )


class Original:
    def __init__(self, path):
        with path.open("rb") as stream:
            self.header = read_header(stream, path.stat().st_size, path.name)
            stream.seek(self.header.data_start)
            self._data = stream.read()

    def __contains__(self, name):
        return PREFIX + name in self.header.fields

    def __getitem__(self, name):
        return self.header.fields[PREFIX + name].value

    def write(self, path, **values):
        """Each keyword is a key under `tokenizer.ggml.`, with its new value, or None to drop it."""
        patches = [Patch(PREFIX + name, value, "") for name, value in values.items()]
        path.write_bytes(b"".join([*encode_header(self.header, patches), self._data]))
        return path
