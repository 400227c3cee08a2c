"""The undo record and the journal of a source folder. docs/in-place.md gives the format."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from endmark.errors import ModelError
from endmark.locate.records import record_path
from endmark.repair.gguf.record import digest

VERSION = 1
_MAGIC = b"endmark-folder"


@dataclass(frozen=True)
class State:
    """What is under one name: a file, a link to one, or nothing."""

    content: bytes | None = None
    link: str | None = None

    @classmethod
    def of(cls, path: Path) -> "State":
        if path.is_symlink():
            return cls(link=str(path.readlink()))
        return cls(path.read_bytes() if path.exists() else None)

    @property
    def fingerprint(self) -> str:
        if self.link is not None:
            return f"link {self.link}"
        return "absent" if self.content is None else digest(self.content)


@dataclass(frozen=True)
class Record:
    states: Mapping[str, State]
    """By file name. In an undo record, as before the first repair; in a journal, as they are to become."""
    known: Mapping[str, list[str]] = field(default_factory=dict)
    """The fingerprints of every other state that a file has had under our hands."""

    def strangers(self, folder: Path) -> list[str]:
        """The files that someone else has changed since."""
        ours = {name: (state.fingerprint, *self.known.get(name, ())) for name, state in self.states.items()}
        return [name for name in ours if State.of(folder / name).fingerprint not in ours[name]]

    def encoded(self) -> bytes:
        files = {
            name: {
                "content": None if state.content is None else base64.b64encode(state.content).decode(),
                "link": state.link,
                "fingerprint": state.fingerprint,
                "known": self.known.get(name, []),
            }
            for name, state in self.states.items()
        }
        return b"%s %d\n%s\n" % (_MAGIC, VERSION, json.dumps({"files": files}).encode())


def read_record(folder: Path, role: str) -> Record | None:
    path = record_path(folder, role)
    if not path.is_file():
        return None
    heading, _, body = path.read_bytes().partition(b"\n")
    magic, _, version = heading.strip().partition(b" ")
    if magic == _MAGIC and version.isdigit() and version != b"%d" % VERSION:
        raise ModelError(f"{path}: the record is of a later format than this release reads; upgrade endmark")
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        files = json.loads(body)["files"]
        states = {
            name: State(None if entry["content"] is None else base64.b64decode(entry["content"]), entry["link"])
            for name, entry in files.items()
        }
        is_whole = all(states[name].fingerprint == entry["fingerprint"] for name, entry in files.items())
        if magic == _MAGIC and is_whole and all(map(_is_repairable, files)):
            return Record(states, {name: list(entry["known"]) for name, entry in files.items()})
    raise ModelError(f"{path}: the record is damaged; delete it to go on without it")


def _is_repairable(name: str) -> bool:
    """A record may have come with a downloaded folder, so it names nothing but settings within that."""
    path = PureWindowsPath(name)
    is_setting = path.suffix in (".json", ".jinja") or path.name in ("vocab.txt", "merges.txt")
    return not path.anchor and ".." not in path.parts and is_setting
