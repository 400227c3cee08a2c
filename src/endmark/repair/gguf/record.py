"""The undo record of a GGUF that was repaired in place. docs/in-place.md gives the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from endmark.locate.record_paths import record_path
from endmark.repair.in_place import encode_record, read_record, sha256

_MAGIC = b"endmark-undo"
_SAMPLES = 64
_SAMPLE_SIZE = 1 << 16
_MAX_LINE = 1 << 20


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


@dataclass(frozen=True)
class GgufUndoRecord:
    """What it takes to restore a GGUF, and to tell that nobody else has changed it.

    A repair changes only the header, so the tensor data is always the file's last `data_size` bytes.
    """

    old_header: bytes
    """Every byte before the tensor data, as it was before the first repair."""
    data_size: int
    samples: tuple[tuple[int, int, str], ...]
    """Samples of the tensor data. Each has its offset within that data, its length and its SHA-256."""
    headers: tuple[tuple[int, str], ...]
    """Size and hash of the header before the latest repair, and after it."""

    @classmethod
    def of(cls, file: BinaryIO, data_start: int, size: int) -> "GgufUndoRecord":
        data_size = size - data_start
        last = max(0, data_size - _SAMPLE_SIZE)
        spans = [
            (offset, min(_SAMPLE_SIZE, data_size)) for offset in {last * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
        ]
        samples = tuple((at, length, sha256(read_at(file, data_start + at, length))) for at, length in sorted(spans))
        return cls(read_at(file, 0, data_start), data_size, samples, ())

    def matches_tensor_data(self, file: BinaryIO, size: int) -> bool:
        """Whether the file has one of the recorded sizes, and the sampled tensor data is unchanged."""
        start = size - self.data_size
        if start not in (len(self.old_header), *(length for length, _ in self.headers)):
            return False
        return all(sha256(read_at(file, start + at, length)) == hashed for at, length, hashed in self.samples)

    def knows_header(self, header: bytes) -> bool:
        return header == self.old_header or (len(header), sha256(header)) in self.headers

    def encoded(self) -> bytes:
        document = {
            "old_size": len(self.old_header) + self.data_size,
            "old_header": {"size": len(self.old_header), "sha256": sha256(self.old_header)},
            "headers": [{"size": size, "sha256": hashed} for size, hashed in self.headers],
            "samples": [{"offset": at, "size": size, "sha256": hashed} for at, size, hashed in self.samples],
        }
        return encode_record(_MAGIC, document) + self.old_header


def read_gguf_record(model: Path) -> GgufUndoRecord | None:
    return read_record(record_path(model, "undo"), _MAGIC, _decode)


def _decode(file: BinaryIO) -> GgufUndoRecord | None:
    document = json.loads(file.readline(_MAX_LINE))
    old_header = file.read()
    data_size = int(document["old_size"]) - len(old_header)
    samples = tuple((int(s["offset"]), int(s["size"]), s["sha256"]) for s in document["samples"])
    headers = tuple((int(header["size"]), header["sha256"]) for header in document["headers"])
    in_bounds = all(0 <= at <= at + size <= data_size for at, size, _ in samples)
    is_intact = in_bounds and sha256(old_header) == document["old_header"]["sha256"]
    return GgufUndoRecord(old_header, data_size, samples, headers) if is_intact else None
