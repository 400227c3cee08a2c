"""Repairs a GGUF file in place, and undoes such a repair.

Crash safety rests on the order of the steps: write the undo record, write a journal that holds the new header, change
the file, and remove the journal. While a journal exists, the file's header may be half written, and either the old
header or the new one can be put back.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from endmark.errors import EndmarkError, FileChanged, ModelError
from endmark.formats.gguf.header import Header
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.reader import read_header
from endmark.formats.gguf.writer import encode_to_fit
from endmark.locate.location import real
from endmark.locate.record_paths import record_path
from endmark.repair import durable_io
from endmark.repair.copy import Progress, require_space
from endmark.repair.gguf.record import GgufUndoRecord, read_at, read_gguf_record
from endmark.repair.gguf.splice import Method, block_size, replace_header
from endmark.repair.guards import opened_alone, refuse_unsafe
from endmark.repair.in_place import HOW_TO_RECOVER, HOW_TO_UNDO, exclusive_repair, set_aside_stale_record, sha256

_SECTOR = 512


@contextmanager
def locked(given: Path) -> Iterator["InPlaceGguf"]:
    file = InPlaceGguf(given)
    with exclusive_repair(given, file.describe_state):
        yield file


class InPlaceGguf:
    """A GGUF that is being repaired or restored in place. Get one from `locked`."""

    def __init__(self, given: Path) -> None:
        self._given = given
        self._model = real(given)
        self.notes: list[str] = []
        self._before: tuple[bytes, GgufUndoRecord] | None = None
        """The header as it was before this process first wrote to the file, and the undo record for it."""
        self.is_unused = False
        """Whether it was certain, when the file was last opened, that no other process uses it."""

    @property
    def _journal(self) -> Path:
        return record_path(self._model, "journal")

    def describe_state(self) -> str:
        """The state of the file on the disk, as the end of a sentence that starts with its name."""
        if self._journal.exists():
            return f"may be half written; {HOW_TO_RECOVER}"
        if self._before is None or self._current_header(self._before[1]) == self._before[0]:
            return "is unchanged"
        if self._current_header(self._before[1]) == self._before[1].old_header:
            return "is intact, and as it was before its first repair"
        return f"is intact and repaired; {HOW_TO_UNDO}"

    def finish_interrupted(self, progress: Progress | None) -> Method | None:
        """Finish an interrupted repair or undo. Returns None if there was none."""
        if not self._journal.exists():
            return None
        with self._opened() as file:
            record = self._record_for(file)
            self._before = self._header_of(file, record), record
            # An undo leaves the journal empty, which takes no space on a full disk.
            header = self._journal.read_bytes() or record.old_header
            return self._write_header(
                file, header if record.knows_header(header) else record.old_header, record, progress
            )

    def repair(self, header: Header, patches: Sequence[Patch], progress: Progress | None) -> Method:
        new = encode_to_fit(header, patches, block_size(self._model))
        with self._opened() as file:
            fresh = GgufUndoRecord.of(file, header.data_start, header.file_size)
            current = fresh.old_header
            if self._model.stat().st_size != header.file_size or not current.startswith(b"".join(header.pieces)):
                raise FileChanged(f"{self._given}: the file changed while it was being read")
            earlier = read_gguf_record(self._model)
            extends_earlier = (
                earlier and earlier.knows_header(current) and earlier.matches_tensor_data(file, header.file_size)
            )
            if earlier and not extends_earlier:
                self.notes.append(set_aside_stale_record(self._model))
            durable_io.move_out_of_uploads(self._model, "undo")
            headers = tuple((len(data), sha256(data)) for data in (current, new))
            record = replace(earlier if earlier and extends_earlier else fresh, headers=headers)
            require_space(self._model, len(record.old_header) + 2 * len(new) - len(current))
            self._before = self._before or (current, record)
            try:
                durable_io.write_durably(self._model, "undo", record.encoded())
                durable_io.write_durably(self._model, "journal", new)
                return self._write_header(file, new, record, progress)
            except (OSError, EndmarkError):
                self._recover(file, current, record)
                raise
            except (KeyboardInterrupt, SystemExit):
                file.close()
                # If the new header is complete, keep it: rolling back could take another copy of the whole file.
                self._recover(file, new if self._current_header(record) == new else current, record)
                raise

    def undo(self, progress: Progress | None) -> Method:
        with self._opened() as file:
            record, was_intact = self._record_for(file), not self._journal.exists()
            before = self._header_of(file, record)
            self._before = before, record
            try:
                durable_io.write_empty(self._model, "journal")
                method = self._write_header(file, record.old_header, record, progress)
            except BaseException:
                file.close()
                if was_intact and self._current_header(record) == before:
                    durable_io.remove(self._model, "journal")
                raise
            durable_io.remove(self._model, "undo")
        return method

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        refuse_unsafe(self._given)
        with opened_alone(self._model) as (file, self.is_unused):
            durable_io.clean_up(self._model)
            try:
                yield file
            finally:
                with suppress(OSError):
                    durable_io.clean_up(self._model)

    def _record_for(self, file: BinaryIO) -> GgufUndoRecord:
        record, size = read_gguf_record(self._model), self._model.stat().st_size
        interrupted = self._journal.exists()
        advice = f"; if the file has been replaced, delete {self._journal}" if interrupted else ""
        if record is None:
            raise ModelError(f"{self._given}: nothing to undo: {record_path(self._model, 'undo')} is absent{advice}")
        if record.matches_tensor_data(file, size):
            header = read_at(file, 0, size - record.data_size)
            if record.knows_header(header) or (interrupted and self._is_half_written(header, record)):
                return record
        raise ModelError(f"{self._given} has changed since its repair, so its undo record no longer applies{advice}")

    def _is_half_written(self, header: bytes, record: GgufUndoRecord) -> bool:
        """Whether `header` could be what an interrupted write left behind.

        A valid header that is no mix of our two belongs to another file, which has replaced ours.
        """
        try:
            size = len(header) + record.data_size
            if read_header(BytesIO(header), size, "").data_start != len(header):
                return True
        except ModelError:
            return True
        ours = (record.old_header, self._journal.read_bytes())
        sectors = (slice(start, start + _SECTOR) for start in range(0, len(header), _SECTOR))
        return all(any(header[sector] == known[sector] for known in ours) for sector in sectors)

    def _header_of(self, file: BinaryIO, record: GgufUndoRecord) -> bytes:
        return read_at(file, 0, self._model.stat().st_size - record.data_size)

    def _current_header(self, record: GgufUndoRecord) -> bytes:
        with self._model.open("rb") as file:
            return self._header_of(file, record)

    def _write_header(self, file: BinaryIO, header: bytes, record: GgufUndoRecord, progress: Progress | None) -> Method:
        method = replace_header(self._model, file, header, record.data_size, progress, is_unused=self.is_unused)
        durable_io.remove(self._model, "journal")
        return method

    def _recover(self, file: BinaryIO, header: bytes, record: GgufUndoRecord) -> None:
        """After a failure, leave the file intact with `header`. If that fails too, the journal stays."""
        with suppress(OSError, EndmarkError, ValueError):
            file.close()
            with self._model.open("r+b", buffering=0) as reopened:
                if self._header_of(reopened, record) != header:
                    durable_io.write_durably(self._model, "journal", b"")
                    replace_header(self._model, reopened, header, record.data_size, None, is_unused=self.is_unused)
                durable_io.sync(reopened)
            durable_io.sync_folder(self._model.parent)
            durable_io.remove(self._model, "journal")
            if header == record.old_header:
                durable_io.remove(self._model, "undo")
