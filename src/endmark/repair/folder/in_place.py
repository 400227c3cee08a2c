"""Repairs a source folder where it lies, and undoes that.

The order is the undo record, then a journal with the files to come, then each file by a rename, and last the
journal's removal. A rename replaces a link and never writes through it.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from endmark.errors import InPlaceRefused, ModelError, WriteError, reason
from endmark.locate.location import real
from endmark.repair import durable_io
from endmark.repair.folder.record import Record, State, read_record
from endmark.repair.guards import is_in_hub_cache, one_at_a_time
from endmark.text import listed


@contextmanager
def locked(given: Path) -> Iterator["InPlace"]:
    folder = real(given)
    if is_in_hub_cache(given):
        raise InPlaceRefused(f"{given} is in the hub's cache, which names its files by their hashes")
    try:
        with one_at_a_time(folder):
            try:
                yield InPlace(folder)
            finally:
                durable_io.tidy(folder)
    except OSError as error:
        raise WriteError(f"{given}: cannot write: {reason(error)}") from error
    except (KeyboardInterrupt, SystemExit) as interruption:
        interruption.add_note(f"nothing in {given} is lost: `endmark fix --in-place` or `endmark undo` settles it")
        raise


class InPlace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.notes: list[str] = []

    def finish_interrupted(self) -> None:
        if journal := read_record(self._folder, "journal"):
            self._require_unchanged(journal, "delete its journal to go on")
            self._carry_out(journal.states)
            self.notes.append("An interrupted repair was finished first.")

    def repair(self, contents: Mapping[str, bytes | None]) -> None:
        new = {name: State(content) for name, content in contents.items()}
        self._refuse_unsafe(new)
        record = read_record(self._folder, "undo") or Record({})
        if record.strangers(self._folder):
            kept = durable_io.set_aside(self._folder, "undo")
            self.notes.append(f"The folder had changed since its last repair, whose record is now {kept.name}.")
            record = Record({})
        current = {name: State.of(self._folder / name) for name in new}
        known = {name: [*record.known.get(name, ()), state.fingerprint] for name, state in new.items()}
        record = Record({**current, **record.states}, {**record.known, **known})
        durable_io.write_durably(self._folder, "undo", record.encoded())
        self._journalled(new)

    def undo(self) -> None:
        if (record := read_record(self._folder, "undo")) is None:
            raise ModelError(f"{self._folder}: nothing to undo: it has no undo record")
        self._require_unchanged(record, "undo would lose that")
        self._journalled(record.states)
        durable_io.remove(self._folder, "undo")

    def _require_unchanged(self, record: Record, consequence: str) -> None:
        self._refuse_unsafe(record.states)
        if changed := record.strangers(self._folder):
            raise ModelError(f"{self._folder}: {listed(changed)} changed since the repair; {consequence}")

    def _refuse_unsafe(self, states: Mapping[str, State]) -> None:
        for path in (self._folder / name for name in states):
            if not real(path.parent).is_relative_to(self._folder):
                raise InPlaceRefused(f"{path.parent} is a link to a folder elsewhere")
            if not path.is_symlink() and path.exists() and not path.stat().st_mode & 0o222:
                raise InPlaceRefused(f"{path} is read-only")

    def _journalled(self, states: Mapping[str, State]) -> None:
        before = {name: [State.of(self._folder / name).fingerprint] for name in states}
        durable_io.write_durably(self._folder, "journal", Record(states, before).encoded())
        self._carry_out(states)

    def _carry_out(self, states: Mapping[str, State]) -> None:
        for name, state in states.items():
            if State.of(path := self._folder / name) != state:
                self._put(path, state)
        durable_io.remove(self._folder, "journal")

    def _put(self, path: Path, state: State) -> None:
        scratch = durable_io.scratch_path(self._folder)
        scratch.unlink(missing_ok=True)
        if state.link is not None:
            scratch.symlink_to(state.link)
        elif state.content is not None:
            is_own = path.is_file() and not path.is_symlink()
            with durable_io.create_like(path if is_own else self._folder, scratch) as file:
                file.write(state.content)
                durable_io.sync(file)
            with suppress(PermissionError):
                scratch.chmod(stat.S_IMODE((path if is_own else scratch).stat().st_mode))
        if os.path.lexists(scratch):
            path.parent.mkdir(exist_ok=True)
            scratch.replace(path)
        else:
            path.unlink()
        durable_io.sync_folder(path.parent)
