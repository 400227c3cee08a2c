"""Reads a GGUF header, trusting none of its counts and touching no tensor data."""

import struct
from typing import Protocol

from endmark.errors import ModelError
from endmark.formats.gguf import keys
from endmark.formats.gguf.header import MAGIC, PREAMBLE_SIZE, Field, Header, Tensor, aligned
from endmark.formats.gguf.strings import Strings, read_strings, reread_strings
from endmark.formats.gguf.values import SCALAR_CODES, ByteOrder, Value, ValueType, decode_numbers
from endmark.text import excerpt

MAX_HEADER_BYTES = 512 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_ARRAY_ITEMS = 1 << 23
_MAX_NAME_BYTES = 1 << 16
_MAX_NESTED_ARRAYS = 1 << 16
_MAX_NESTING = 8
_MAX_DIMENSIONS = 8
_MAX_ALIGNMENT = 1 << 24
_DEFAULT_ALIGNMENT = 32
_SMALLEST_FIELD = 13
_SMALLEST_TENSOR = 24
_SMALLEST_ITEM = {ValueType.STRING: 8, ValueType.ARRAY: 12} | {
    kind: struct.calcsize("<" + code) for kind, code in SCALAR_CODES.items()
}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_header(stream: Readable, size: int, name: str, like: Header | None = None) -> Header:
    """Parse the header at the start of `stream`, a file of `size` bytes called `name` in errors.

    Arrays of strings that equal those of `like` are shared with it and not parsed again.
    """
    return _Reader(stream, size, name, like).header()


class _Reader:
    def __init__(self, stream: Readable, size: int, name: str, like: Header | None) -> None:
        self._like = like
        self._stream = stream
        self._size = size
        self._name = name
        self._offset = 0
        self._order: ByteOrder = "<"
        self._place = "the header"
        self._taken: list[bytes] = []
        self._nested_arrays = 0

    def header(self) -> Header:
        version, tensor_count, key_count = self._preamble()
        self._require(key_count, "keys", _SMALLEST_FIELD, MAX_KEYS)
        self._require(tensor_count, "tensors", _SMALLEST_TENSOR, MAX_TENSORS)
        fields: dict[str, Field] = {}
        for index in range(key_count):
            self._place = f"key {index + 1} of {key_count}"
            key = self._short_string()
            self._place = f"key {excerpt(key)}"
            if key in fields:
                raise self._error(f"damaged: {self._place} appears twice")
            fields[key] = Field(self._value(self._type(), depth=0, key=key), self._flush())
        self._place = "the tensor table"
        tensors = tuple(self._tensor() for _ in range(tensor_count))
        alignment = self._alignment(fields.get("general.alignment"))
        self._require_data(tensors, aligned(self._offset, alignment))
        table = b"".join(self._flush())
        return Header(version, self._order, fields, tensors, table, alignment, self._offset, self._size)

    def _preamble(self) -> tuple[int, int, int]:
        if self._size == 0:
            raise self._error("the file is empty")
        start = self._take(min(self._size, PREAMBLE_SIZE))
        self._flush()
        if start.startswith(b"version https://git-lfs"):
            raise self._error("a Git LFS pointer, not the model; run `git lfs pull`")
        if not MAGIC.startswith(start[:4]):
            raise self._error(f"not a GGUF file: it starts with {start[:4]!r}")
        if len(start) < PREAMBLE_SIZE:
            raise self._truncated()
        self._order = ">" if start[4:6] == b"\0\0" else "<"
        version, tensor_count, key_count = struct.unpack_from(self._order + "IQQ", start, 4)
        if version not in (2, 3):
            raise self._error(f"GGUF version {version} is not supported, only 2 and 3")
        return version, tensor_count, key_count

    def _value(self, kind: ValueType, depth: int, key: str = "") -> Value:
        if kind is ValueType.STRING:
            return Value(kind, self._take(self._number("Q")).decode(errors="replace"))
        if kind is not ValueType.ARRAY:
            return Value(kind, self._unpack(SCALAR_CODES[kind])[0])
        item_type, count = self._type(), self._number("Q")
        self._require(count, "items", _SMALLEST_ITEM[item_type], MAX_ARRAY_ITEMS)
        if item_type is ValueType.STRING:
            return Value(kind, self._strings(key, count), item_type)
        if item_type is ValueType.ARRAY:
            self._nested_arrays += count
            if depth == _MAX_NESTING or self._nested_arrays > _MAX_NESTED_ARRAYS:
                raise self._error(f"{self._place} nests arrays past the limit")
            return Value(kind, [self._value(item_type, depth + 1) for _ in range(count)], item_type)
        encoded = self._take(count * _SMALLEST_ITEM[item_type])
        return Value(kind, decode_numbers(item_type, encoded, self._order), item_type)

    def _strings(self, key: str, count: int) -> Strings:
        field = self._like.fields.get(key) if self._like and self._like.order == self._order else None
        known = field.value.data if field and field.value.item_type is ValueType.STRING else None
        if known is not None and len(known) == count:
            return reread_strings(self._take, known, split=key == keys.TOKENS)
        return read_strings(self._take, count, self._order, split=key == keys.TOKENS)

    def _tensor(self) -> Tensor:
        name, dimensions = self._short_string(), self._number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._error(f"damaged: tensor {excerpt(name)} claims {dimensions:,} dimensions")
        *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
        return Tensor(name, tuple(shape), kind, offset)

    def _alignment(self, field: Field | None) -> int:
        if field is None:
            return _DEFAULT_ALIGNMENT
        alignment: int = field.value.data
        if field.value.type is not ValueType.UINT32 or alignment.bit_count() != 1:
            raise self._error("damaged: general.alignment is not a UINT32 power of two")
        if alignment > _MAX_ALIGNMENT:
            raise self._error(f"general.alignment is past the limit of {_MAX_ALIGNMENT:,}")
        return alignment

    def _require_data(self, tensors: tuple[Tensor, ...], data_start: int) -> None:
        if not tensors:
            return
        last = max(tensors, key=lambda tensor: tensor.offset)
        needed = data_start + last.offset + (1 if last.size is None else last.size)
        if needed > self._size:
            raise self._error(
                f"truncated in the tensor data: it has {self._size:,} bytes of {needed:,}; download it again"
            )

    def _require(self, count: int, what: str, smallest: int, limit: int) -> None:
        if count * smallest > self._size - self._offset:
            raise self._error(
                f"truncated or damaged: {self._place} claims {count:,} {what}, "
                f"an impossible count for a file of {self._size:,} bytes"
            )
        if count > limit:
            raise self._error(f"{self._place} has {count:,} {what}, past the limit of {limit:,}")

    def _type(self) -> ValueType:
        number = self._number("I")
        if number >= len(ValueType):
            raise self._error(f"damaged: {self._place} has the unknown value type {number}")
        return ValueType(number)

    def _short_string(self) -> str:
        length = self._number("Q")
        self._require(length, "bytes of name", 1, _MAX_NAME_BYTES)
        return self._take(length).decode(errors="backslashreplace")

    def _number(self, code: str) -> int:
        return self._unpack(code)[0]

    def _unpack(self, codes: str) -> tuple[int, ...]:
        layout = self._order + codes
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        if self._offset + size > self._size:
            raise self._truncated()
        if self._offset + size > MAX_HEADER_BYTES:
            raise self._error(f"{self._place} takes the header past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        data = self._stream.read(size)
        if len(data) != size:
            raise self._truncated()
        self._offset += size
        self._taken.append(data)
        return data

    def _flush(self) -> tuple[bytes, ...]:
        taken, self._taken = self._taken, []
        return tuple(taken)

    def _truncated(self) -> ModelError:
        return self._error(f"truncated or damaged: {self._place} runs past the end at {self._size:,} bytes")

    def _error(self, cause: str) -> ModelError:
        return ModelError(f"{self._name}: {cause}")
