"""Reads the records of a JSONL, JSON or Parquet file one at a time, so that memory does not grow with the file."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from endmark.errors import DataError, reason
from endmark.text import excerpt

# A context of a million tokens has 4 MB of text, and 16 MB as ids and labels.
MAX_RECORD_CHARACTERS = 64 << 20
_TOO_LONG = f"it is past the limit of {MAX_RECORD_CHARACTERS >> 20} MiB"
_BLOCK = 1 << 20
_PARQUET_BATCH = 256
_BETWEEN_RECORDS = re.compile(r"[\s,\]\ufeff]*")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    name: str
    """Such as `line 12`."""
    value: Any = None
    size: int = 0
    """About how many bytes it has."""
    failure: str = ""
    """Why it has no value."""


def read_records(path: Path) -> Iterator[Record]:
    """The content shows the format, since `datasets` saves JSONL under the name .json."""
    try:
        with path.open("rb") as binary:
            start = binary.read(256)
        if start.startswith(b"PAR1"):
            yield from _parquet_rows(path)
            return
        if b"\0" in start:
            raise DataError(f"{path}: not JSONL, JSON or Parquet; text must be saved as UTF-8, and not compressed")
        if start.startswith(b"version https://git-lfs"):
            raise DataError(f"{path}: it is a Git LFS pointer; run `git lfs pull`")
        # A byte that is not UTF-8 becomes a lone surrogate, and spoils only its own row.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            is_jsonl = _has_a_record_per_line(stream)
            stream.seek(0)
            yield from _lines(stream) if is_jsonl else _Document(stream).records()
    except OSError as error:
        raise DataError(f"{path}: cannot read: {reason(error)}") from error


def _has_a_record_per_line(stream: TextIO) -> bool:
    """In a JSON document the first line is incomplete, or is all that there is."""
    lines = (line for line in iter(lambda: stream.readline(_BLOCK), "") if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if first.lstrip().startswith("["):
        return bool(second) and not _parsed("", first).failure
    return not (first.lstrip().startswith("{") and _parsed("", first).failure and second.startswith((" ", "\t", '"')))


def _lines(stream: TextIO) -> Iterator[Record]:
    for number in count(1):
        if not (line := stream.readline(MAX_RECORD_CHARACTERS)):
            return
        if len(line) == MAX_RECORD_CHARACTERS:
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
            yield Record(f"line {number}", failure=_TOO_LONG)
        elif not line.isspace():
            # Files that were joined with `cat` have a BOM at the start of each.
            yield _parsed(f"line {number}", line.removeprefix("\ufeff"))


def _parsed(name: str, text: str) -> Record:
    try:
        return Record(name, json.loads(text), len(text))
    except (ValueError, RecursionError) as error:
        return Record(name, failure=_not_json(error))


def _not_json(error: Exception) -> str:
    cause = (
        error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else error
    )
    return f"it is not valid JSON ({excerpt(str(cause))})"


class _Document:
    """A JSON array, or objects that each take several lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at, self._line = stream, "", 0, 1

    def records(self) -> Iterator[Record]:
        self._skip_to_record()
        self._at += self._text.startswith("[", self._at)
        last_line = 0
        for number in count(1):
            indent = self._skip_to_record()
            if self._at == len(self._text):
                return
            name = f"line {self._line}" if self._line != last_line else f"row {number} (line {self._line})"
            last_line = self._line
            yield (record := self._record(name))
            # The next line that starts an object as far to the left is the next record.
            if record.failure and not self._skip_to(f"\n{indent}{{"):
                yield Record(f"the rest after {name}", failure="it could not be told apart from that row")
                return

    def _record(self, name: str) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                is_cut_off = isinstance(error, json.JSONDecodeError) and self._text.find("\n", error.pos) < 0
                if len(self._text) - self._at > MAX_RECORD_CHARACTERS and is_cut_off:
                    return Record(name, failure=f"{_TOO_LONG}, or {_not_json(error)}")
                if not (is_cut_off and self._read_more()):
                    return Record(name, failure=_not_json(error))
            else:
                record = Record(name, value, end - self._at)
                self._advance(end)
                return record

    def _skip_to_record(self) -> str:
        """Gives the indentation of the record."""
        while True:
            gap = _BETWEEN_RECORDS.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) or len(gap[0]) > MAX_RECORD_CHARACTERS or not self._read_more():
                self._advance(self._at + len(gap[0]))
                return gap[0].rpartition("\n")[2]

    def _skip_to(self, text: str) -> bool:
        """False if that leaves records unread, as in a file of one line."""
        first_line = self._line
        while (found := self._text.find(text, self._at)) < 0:
            self._advance(max(self._at, len(self._text) - len(text)))
            if not self._read_more():
                self._advance(len(self._text))
                return self._line > first_line + 1
        self._advance(found)
        return True

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._stream.read(max(_BLOCK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _parquet_rows(path: Path) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ModuleNotFoundError as error:
        raise DataError(f"{path}: reading Parquet needs pyarrow; run: pip install pyarrow") from error
    numbers = count(1)
    try:
        with parquet.ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file:
            for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False):
                size = batch.nbytes // max(1, batch.num_rows)
                for row in batch.to_pylist():
                    yield Record(f"row {next(numbers)}", without_nulls(row), size)
    except (ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"{path}: not a valid Parquet file: {excerpt(str(error), 200)}") from error


def without_nulls(value: Any) -> Any:
    """Parquet gives every message the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) and dict in map(type, value[:1]) else value
