"""GGUF's typed values and their encoding."""

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias

ByteOrder: TypeAlias = Literal["<", ">"]
NATIVE_ORDER: ByteOrder = "<" if sys.byteorder == "little" else ">"


class ValueType(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


SCALAR_CODES = {kind: code for kind, code in zip(ValueType, "BbHhIif?  Qqd", strict=True) if code != " "}


class Value(NamedTuple):
    """A number, bool or str; or for an array a sequence of numbers, of bytes, or of further Values."""

    type: ValueType
    data: Any
    item_type: ValueType | None = None

    @property
    def type_name(self) -> str:
        return self.type.name if self.item_type is None else f"an array of {self.item_type.name}"


def uint32(number: int) -> Value:
    return Value(ValueType.UINT32, number)


def boolean(flag: bool) -> Value:
    return Value(ValueType.BOOL, flag)


def string(text: str) -> Value:
    return Value(ValueType.STRING, text)


def int32_array(numbers: Iterable[int]) -> Value:
    return Value(ValueType.ARRAY, array("i", numbers), ValueType.INT32)


def decode_numbers(kind: ValueType, encoded: bytes, order: ByteOrder) -> Sequence[Any]:
    if kind is ValueType.BOOL:
        return [bool(byte) for byte in encoded]
    numbers = array(SCALAR_CODES[kind], encoded)
    if order != NATIVE_ORDER:
        numbers.byteswap()
    return numbers


def encode_string(text: bytes, order: ByteOrder) -> bytes:
    return struct.pack(order + "Q", len(text)) + text


def encode_field(key: str, value: Value, order: ByteOrder) -> bytes:
    return encode_string(key.encode(), order) + struct.pack(order + "I", value.type) + _encode(value, order)


def _encode(value: Value, order: ByteOrder) -> bytes:
    if value.type is ValueType.STRING:
        return encode_string(value.data.encode(), order)
    if value.item_type is None:
        return struct.pack(order + SCALAR_CODES[value.type], value.data)
    if value.item_type is ValueType.STRING:
        items = b"".join(encode_string(item, order) for item in value.data)
    elif value.item_type is ValueType.ARRAY:
        items = b"".join(_encode(item, order) for item in value.data)
    else:
        items = struct.pack(f"{order}{len(value.data)}{SCALAR_CODES[value.item_type]}", *value.data)
    return struct.pack(order + "IQ", value.item_type, len(value.data)) + items
