"""Reads the token embeddings from the file as they are needed, and notices if they are overwritten."""

import logging
import mmap
import os
import threading
import weakref
import zlib

import numpy as np
from numpy.typing import NDArray

from endmark.backends.errors import EngineError
from endmark.backends.retrieval import Array
from endmark.errors import ModelError, reason
from endmark.formats.gguf import keys
from endmark.formats.gguf.arrays import as_array
from endmark.formats.gguf.header import TensorData
from endmark.locate.location import LocalPart
from endmark.locate.tensors import GgufWeights

_CHUNK_BYTES = 1 << 20
_OVERWRITTEN = "the model's file has been overwritten; restart the server"
_log = logging.getLogger("endmark")


class TokenTable:
    """The token embeddings, mapped from the file and dequantized a few rows at a time.

    As F32, the 250,000 rows of XLM-R would take twice the memory of all its other weights.
    """

    def __init__(self, weights: GgufWeights) -> None:
        self._tensor = tensor = weights.metadata.tensors[keys.EMBEDDINGS]
        part, data_start = weights.places[keys.EMBEDDINGS]
        assert isinstance(part, LocalPart) and tensor.size
        self._start, self._end = data_start + tensor.offset, data_start + tensor.offset + tensor.size
        try:
            self._file = part.path.open("rb", buffering=0)
            weakref.finalize(self, self._file.close)
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"{part.name}: {reason(error)}") from error
        if self._end > len(mapped):
            raise ModelError(f"{part.name}: the tensor {tensor.name} is truncated")
        self._bytes = np.frombuffer(mapped, np.uint8, tensor.size, self._start)
        self._checking, self._is_intact = threading.Lock(), True
        self._checked_version, self._original_checksum = self._file_version(), self._checksum()

    def _file_version(self) -> tuple[int, ...]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _checksum(self) -> int:
        """It reads the file and not the mapping, which would bring every row into this process's memory."""
        self._file.seek(self._start)
        checksum = 0
        for start in range(self._start, self._end, _CHUNK_BYTES):
            checksum = zlib.crc32(self._file.read(min(_CHUNK_BYTES, self._end - start)), checksum)
        return checksum

    def is_intact(self) -> bool:
        """False once the table has been written over. It is read again only if the file's size or times change."""
        with self._checking:
            if self._is_intact and (version := self._file_version()) != self._checked_version:
                self._checked_version, self._is_intact = version, self._checksum() == self._original_checksum
                if not self._is_intact:
                    _log.warning(_OVERWRITTEN)
            return self._is_intact

    def rows(self, ids: NDArray[np.int64]) -> Array:
        width, count = self._tensor.shape
        # Before, because reading past the file's new end would crash the process; after, in case of a write meanwhile.
        if self.is_intact():
            data = self._bytes.reshape(count, -1)[ids].tobytes()
            if self.is_intact():
                return as_array(TensorData((width, len(ids)), self._tensor.type, data))
        raise EngineError(503, _OVERWRITTEN)
