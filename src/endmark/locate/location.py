"""Where the files of a GGUF model are, and how the parts of a split model are named."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from endmark.errors import ModelError, reason
from endmark.formats.hf.files import Files
from endmark.formats.ollama.manifest import OllamaModel
from endmark.locate.record_paths import record_path

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.ASCII | re.DOTALL)


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def seek(self, offset: int, /) -> object: ...


class ModelPart(Protocol):
    """One file of a model, on this machine, on the hub or at a URL."""

    @property
    def name(self) -> str: ...

    def open(self, first: range | None = None) -> AbstractContextManager[tuple[Stream, int]]:
        """A stream of the file, and its size in bytes. `first` is what will be read first, if not the file's start."""

    def fetched(self) -> "ModelPart":
        """The same file, downloaded first if it is on the hub."""


class LocalPart(NamedTuple):
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self, first: range | None = None) -> Iterator[tuple[Stream, int]]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise ModelError(f"{self.path}: not a regular file")
            with self.path.open("rb", buffering=0) as stream:
                yield stream, self.path.stat().st_size
        except OSError as error:
            raise ModelError(f"{self.path}: {reason(error)}") from error

    def fetched(self) -> "LocalPart":
        return self


@dataclass(frozen=True)
class Location:
    name: str
    """A name that finds this model again when it is passed to endmark."""
    parts: tuple[ModelPart, ...]
    neighbours: Files | None = None
    """The other files in the same folder or repository."""
    ollama: OllamaModel | None = None
    missing: str | None = None
    """The name of a part that should be there and is not."""

    @property
    def path(self) -> Path | None:
        """The first part, if it is on this machine."""
        return self.parts[0].path if isinstance(self.parts[0], LocalPart) else None


def real(path: Path) -> Path:
    """The path with links resolved. Unlike `Path.resolve`, it leaves a loop of links for `open` to report."""
    return Path(os.path.realpath(path))


def has_repair_file(model: Path, role: str) -> bool:
    """Whether a repair in place keeps an `undo` record or a `journal` for this file or source folder."""
    return os.path.lexists(record_path(real(model), role))


def part_names(name: str) -> list[str]:
    """The names of all parts of the split model that `name` belongs to, or just `name` if it is not split."""
    split = _SPLIT_NAME.fullmatch(name)
    if not split or not 1 <= int(split["number"]) <= int(split["count"]):
        return [name]
    return numbered(split["stem"], int(split["count"]))


def numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def first_part(name: str) -> str:
    split = _SPLIT_NAME.fullmatch(name)
    is_part = split and 1 <= int(split["number"]) <= int(split["count"])
    return f"{split['stem']}-00001-of-{split['count']}.gguf" if split and is_part else name


def gguf_sets(names: Iterable[str]) -> list[str]:
    """The first part of each GGUF among `names`. macOS leaves `._` files beside real ones on some disks."""
    ggufs = (name for name in names if name.lower().endswith(".gguf") and not name.rpartition("/")[2].startswith("._"))
    return sorted(set(map(first_part, ggufs)))
