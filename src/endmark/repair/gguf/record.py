"""The undo record of a file repaired in place. docs/in-place.md gives the format."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from endmark.errors import ModelError
from endmark.locate.records import record_path

VERSION = 1
_MAGIC = b"endmark-undo"
_SAMPLES = 64
_SAMPLE_SIZE = 1 << 16
_MAX_LINE = 1 << 20


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


@dataclass(frozen=True)
class Record:
    """A repair changes only what comes before the data, so the data is always the file's last `data_size` bytes."""

    old_header: bytes
    """All before the data, as it was before the first repair."""
    data_size: int
    samples: tuple[tuple[int, int, str], ...]
    """Offset within the data, length and hash."""
    headers: tuple[tuple[int, str], ...]
    """Size and hash of the header before the latest repair, and after it."""

    @classmethod
    def of(cls, file: BinaryIO, data_start: int, size: int) -> "Record":
        data_size = size - data_start
        last = max(0, data_size - _SAMPLE_SIZE)
        spans = [
            (offset, min(_SAMPLE_SIZE, data_size)) for offset in {last * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
        ]
        samples = tuple((at, length, digest(read_at(file, data_start + at, length))) for at, length in sorted(spans))
        return cls(read_at(file, 0, data_start), data_size, samples, ())

    def holds_the_data(self, file: BinaryIO, size: int) -> bool:
        """Whether the file has a size that it had under our hands, and the same data."""
        start = size - self.data_size
        if start not in (len(self.old_header), *(length for length, _ in self.headers)):
            return False
        return all(digest(read_at(file, start + at, length)) == hashed for at, length, hashed in self.samples)

    def knows(self, header: bytes) -> bool:
        return header == self.old_header or (len(header), digest(header)) in self.headers

    def encoded(self) -> bytes:
        document = {
            "old_size": len(self.old_header) + self.data_size,
            "old_header": {"size": len(self.old_header), "sha256": digest(self.old_header)},
            "headers": [{"size": size, "sha256": hashed} for size, hashed in self.headers],
            "samples": [{"offset": at, "size": size, "sha256": hashed} for at, size, hashed in self.samples],
        }
        return b"%s %d\n%s\n%s" % (_MAGIC, VERSION, json.dumps(document).encode(), self.old_header)


def read_record(model: Path) -> Record | None:
    path = record_path(model, "undo")
    if not path.is_file():
        return None
    with path.open("rb") as file:
        magic, _, version = file.readline(_MAX_LINE).strip().partition(b" ")
        if magic == _MAGIC and version.isdigit() and version != b"%d" % VERSION:
            raise ModelError(f"{path}: the undo record is of a later format than this release reads; upgrade endmark")
        with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
            document = json.loads(file.readline(_MAX_LINE))
            old_header = file.read()
            data_size = int(document["old_size"]) - len(old_header)
            samples = tuple((int(s["offset"]), int(s["size"]), s["sha256"]) for s in document["samples"])
            headers = tuple((int(header["size"]), header["sha256"]) for header in document["headers"])
            in_bounds = all(0 <= at <= at + size <= data_size for at, size, _ in samples)
            if magic == _MAGIC and in_bounds and digest(old_header) == document["old_header"]["sha256"]:
                return Record(old_header, data_size, samples, headers)
    raise ModelError(f"{path}: the undo record is damaged; delete it to go on without it")
