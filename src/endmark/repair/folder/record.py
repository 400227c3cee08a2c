"""The undo record and the journal of a source folder. docs/in-place.md gives the format."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from endmark.locate.record_paths import record_path
from endmark.repair.in_place import encode_record, read_record, sha256

_MAGIC = b"endmark-folder"


@dataclass(frozen=True)
class FileState:
    """What exists at one path: a file, a symbolic link, or nothing."""

    content: bytes | None = None
    link: str | None = None

    @classmethod
    def of(cls, path: Path) -> "FileState":
        if path.is_symlink():
            return cls(link=str(path.readlink()))
        return cls(path.read_bytes() if path.exists() else None)

    @property
    def fingerprint(self) -> str:
        if self.link is not None:
            return f"link {self.link}"
        return "absent" if self.content is None else sha256(self.content)


@dataclass(frozen=True)
class FolderRecord:
    """An undo record or a journal. Both have the same format."""

    states: Mapping[str, FileState]
    """By file name: the state before the first repair in an undo record, and the new state in a journal."""
    known: Mapping[str, list[str]] = field(default_factory=dict)
    """By file name, the fingerprints of every other state that our repairs have left the file in."""

    def changed_by_others(self, folder: Path) -> list[str]:
        """The files that are in none of the recorded states, because someone else has changed them."""
        ours = {name: (state.fingerprint, *self.known.get(name, ())) for name, state in self.states.items()}
        return [name for name in ours if FileState.of(folder / name).fingerprint not in ours[name]]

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
        return encode_record(_MAGIC, {"files": files})


def read_folder_record(folder: Path, role: str) -> FolderRecord | None:
    return read_record(record_path(folder, role), _MAGIC, _decode)


def _decode(file: BinaryIO) -> FolderRecord | None:
    files = json.load(file)["files"]
    states = {
        name: FileState(None if entry["content"] is None else base64.b64decode(entry["content"]), entry["link"])
        for name, entry in files.items()
    }
    is_intact = all(states[name].fingerprint == entry["fingerprint"] for name, entry in files.items())
    if not is_intact or not all(map(_is_repairable, files)):
        return None
    return FolderRecord(states, {name: list(entry["known"]) for name, entry in files.items()})


def _is_repairable(name: str) -> bool:
    """A record is untrusted, as it may come with a download. It may name only config files inside the folder."""
    path = PureWindowsPath(name)
    is_setting = path.suffix in (".json", ".jinja") or path.name in ("vocab.txt", "merges.txt")
    return not path.anchor and ".." not in path.parts and is_setting
