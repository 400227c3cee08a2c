"""Repairs a Hugging Face model folder in place, and undoes such a repair.

Crash safety rests on the order of the steps: write the undo record, write a journal that holds the new files, replace
each file by a rename, and remove the journal. A rename replaces a symbolic link, and never writes through it.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from endmark.errors import InPlaceRefused, ModelError
from endmark.locate.location import real
from endmark.repair import durable_io
from endmark.repair.folder.record import FileState, FolderRecord, read_folder_record
from endmark.repair.guards import is_in_hub_cache
from endmark.repair.in_place import HOW_TO_RECOVER, exclusive_repair, set_aside_stale_record
from endmark.text import listed


@contextmanager
def locked(given: Path) -> Iterator["InPlaceFolder"]:
    folder = real(given)
    if is_in_hub_cache(given):
        raise InPlaceRefused(f"{given} is in the hub's cache, which names its files by their hashes")
    with exclusive_repair(given, lambda: f"may be partly repaired, but nothing is lost; {HOW_TO_RECOVER}"):
        try:
            yield InPlaceFolder(folder)
        finally:
            durable_io.clean_up(folder)


class InPlaceFolder:
    """A model folder that is being repaired or restored in place. Get one from `locked`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.notes: list[str] = []

    def finish_interrupted(self) -> None:
        if journal := read_folder_record(self._folder, "journal"):
            self._require_unchanged(journal, "delete its journal to go on")
            self._write_files(journal.states)
            self.notes.append("An interrupted repair was finished first.")

    def repair(self, contents: Mapping[str, bytes | None]) -> None:
        new = {name: FileState(content) for name, content in contents.items()}
        self._refuse_unsafe(new)
        record = read_folder_record(self._folder, "undo") or FolderRecord({})
        if record.changed_by_others(self._folder):
            self.notes.append(set_aside_stale_record(self._folder))
            record = FolderRecord({})
        current = {name: FileState.of(self._folder / name) for name in new}
        known = {name: [*record.known.get(name, ()), state.fingerprint] for name, state in new.items()}
        record = FolderRecord({**current, **record.states}, {**record.known, **known})
        durable_io.write_durably(self._folder, "undo", record.encoded())
        self._write_with_journal(new)

    def undo(self) -> None:
        if (record := read_folder_record(self._folder, "undo")) is None:
            raise ModelError(f"{self._folder}: nothing to undo: it has no undo record")
        self._require_unchanged(record, "undo would lose those changes")
        self._write_with_journal(record.states)
        durable_io.remove(self._folder, "undo")

    def _require_unchanged(self, record: FolderRecord, consequence: str) -> None:
        self._refuse_unsafe(record.states)
        if changed := record.changed_by_others(self._folder):
            raise ModelError(f"{self._folder}: {listed(changed)} changed since the repair; {consequence}")

    def _refuse_unsafe(self, states: Mapping[str, FileState]) -> None:
        for path in (self._folder / name for name in states):
            if not real(path.parent).is_relative_to(self._folder):
                raise InPlaceRefused(f"{path.parent} is a link to a folder elsewhere")
            if not path.is_symlink() and path.exists() and not path.stat().st_mode & 0o222:
                raise InPlaceRefused(f"{path} is read-only")

    def _write_with_journal(self, states: Mapping[str, FileState]) -> None:
        before = {name: [FileState.of(self._folder / name).fingerprint] for name in states}
        durable_io.write_durably(self._folder, "journal", FolderRecord(states, before).encoded())
        self._write_files(states)

    def _write_files(self, states: Mapping[str, FileState]) -> None:
        for name, state in states.items():
            if FileState.of(path := self._folder / name) != state:
                self._write_file(path, state)
        durable_io.remove(self._folder, "journal")

    def _write_file(self, path: Path, state: FileState) -> None:
        scratch = durable_io.scratch_path(self._folder)
        scratch.unlink(missing_ok=True)
        if state.link is not None:
            scratch.symlink_to(state.link)
        elif state.content is not None:
            is_regular_file = path.is_file() and not path.is_symlink()
            with durable_io.create_like(path if is_regular_file else self._folder, scratch) as file:
                file.write(state.content)
                durable_io.sync(file)
            with suppress(PermissionError):
                scratch.chmod(stat.S_IMODE((path if is_regular_file else scratch).stat().st_mode))
        if os.path.lexists(scratch):
            path.parent.mkdir(exist_ok=True)
            scratch.replace(path)
        else:
            path.unlink()
        durable_io.sync_folder(path.parent)
