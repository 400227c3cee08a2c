"""Reads the scores and a few settings from a SentencePiece `tokenizer.model`, which is a protocol buffer."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from endmark.formats.hf.files import Files

MAX_BYTES = 16 << 20
# Field numbers in sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_SCORE, _MODEL_TYPE, _ADD_DUMMY_PREFIX = 2, 3, 3
_BPE = 2
_MAX_PIECES = 1 << 20


class SentencePiece(NamedTuple):
    scores: Sequence[float]
    is_bpe: bool
    space_prefix: bool


def read_sentencepiece(files: Files, folder: str) -> SentencePiece | None:
    """None if the file is absent, or is in another format, such as a tiktoken file of the same name."""
    path = files.path(folder + "tokenizer.model")
    if path is None or path.stat().st_size > MAX_BYTES:
        return None
    scores, settings = array("f"), {}
    try:
        for (number, content), _ in zip(_fields(path.read_bytes()), range(_MAX_PIECES), strict=False):
            if number == _PIECE:
                scores.append(struct.unpack("<f", dict(_fields(content)).get(_SCORE, bytes(4)))[0])
            elif number in (_TRAINER, _NORMALIZER):
                settings[number] = dict(_fields(content))
        is_bpe, space_prefix = settings[_TRAINER].get(_MODEL_TYPE) == _BPE, settings[_NORMALIZER].get(_ADD_DUMMY_PREFIX)
    except (LookupError, TypeError, struct.error, OSError):
        return None
    return SentencePiece(scores, is_bpe, space_prefix != 0)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    offset = 0
    while offset < len(message):
        tag, offset = _number(message, offset)
        if tag & 7 == 0:
            value, offset = _number(message, offset)
            yield tag >> 3, value
            continue
        size, offset = _number(message, offset) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], offset)
        yield tag >> 3, message[offset : offset + size]
        offset += size


def _number(message: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, offset + place + 1
    raise IndexError(offset)
