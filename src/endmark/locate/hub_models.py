"""The GGUF files of a hub repository."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from endmark.errors import ModelError
from endmark.locate.hub import Repository
from endmark.locate.location import LocalPart, Location, Stream, first_part, gguf_sets, part_names
from endmark.locate.ranges import UrlPart
from endmark.locate.tags import pick
from endmark.text import excerpt, listed

# Reading these beside a remote GGUF would cost more than its header does.
_LARGE_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")


class HubPart(NamedTuple):
    name: str
    repository: Repository
    file: str

    def open(self) -> AbstractContextManager[tuple[Stream, int]]:
        cached = self.repository.cached(self.file)
        return (LocalPart(cached) if cached else UrlPart(self.name, self.repository.url(self.file))).open()

    def fetched(self) -> LocalPart:
        path = self.repository.path(self.file)
        assert path is not None
        return LocalPart(path)


@dataclass(frozen=True)
class SmallFiles:
    """A repository without its vocabulary files."""

    repository: Repository

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def hides_tokenizer(self) -> bool:
        return "tokenizer.json" in self.repository.files

    def path(self, file: str) -> Path | None:
        return None if file.endswith(_LARGE_FILES) else self.repository.path(file)

    def has(self, file: str) -> bool:
        return self.repository.has(file)

    def children(self, folder: str) -> list[str]:
        return self.repository.children(folder)


def hub_locations(
    repository: Repository, prefix: str, file: str | None, tag: str | None, folder: str = "", one: bool = False
) -> list[Location]:
    """The GGUF that a file name or a tag picks. Without them, all in `folder`, or the default if `one` is needed.

    `prefix` starts their names.
    """
    sets = gguf_sets(name for name in repository.files if not folder or name.startswith(f"{folder}/"))
    if file is not None:
        if file not in repository.files:
            raise ModelError(f"{prefix}: no file {excerpt(file)}; it has {_choices(sets)}")
        sets = [first_part(file)]
    elif folder and not sets:
        raise ModelError(f"{prefix}: no GGUF files in {excerpt(folder)}")
    elif (tag or one) and (picked := pick(sets, tag)):
        sets = [picked]
    elif tag:
        raise ModelError(f"{prefix}: no model fits the tag {excerpt(tag)}; it has {_choices(sets)}")
    return [_location(repository, prefix, first) for first in sets]


def _choices(names: list[str]) -> str:
    return listed(map(excerpt, names)) or "no GGUF files"


def _location(repository: Repository, prefix: str, first: str) -> Location:
    files = part_names(first)
    parts = tuple(HubPart(f"{prefix}/{file}", repository, file) for file in files)
    missing = next((part.name for part in parts if part.file not in repository.files), None)
    return Location(parts[0].name, parts, SmallFiles(repository), missing=missing)
