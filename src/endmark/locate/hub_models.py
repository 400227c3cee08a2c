"""Finds the GGUF files of a hub repository, and picks one by a quantization tag as llama.cpp does."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from endmark.errors import ModelError
from endmark.locate.hub import Repository
from endmark.locate.location import LocalPart, Location, Stream, first_part, gguf_sets, part_names
from endmark.locate.ranges import UrlPart
from endmark.models.gguf_conversion import COMPANION_FILE_WORDS
from endmark.text import excerpt, listed

# Reading these beside a remote GGUF would cost more than its header does.
_LARGE_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")


class HubPart(NamedTuple):
    name: str
    repository: Repository
    file: str

    def open(self, first: range | None = None) -> AbstractContextManager[tuple[Stream, int]]:
        cached = self.repository.cached(self.file)
        return (LocalPart(cached) if cached else UrlPart(self.name, self.repository.url(self.file))).open(first)

    def fetched(self) -> LocalPart:
        path = self.repository.path(self.file)
        assert path is not None
        return LocalPart(path)


@dataclass(frozen=True)
class RepositoryWithoutVocabulary:
    """A view of a repository that hides its vocabulary files, which are too large to download unasked."""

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
    """The GGUF that `file` or `tag` selects. Without either, all GGUFs in `folder`, or with `one` the default.

    Each location's name starts with `prefix`.
    """
    sets = gguf_sets(name for name in repository.files if not folder or name.startswith(f"{folder}/"))
    if file is not None:
        if file not in repository.files:
            raise ModelError(f"{prefix}: no file {excerpt(file)}; it has {_choices(sets)}")
        sets = [first_part(file)]
    elif folder and not sets:
        raise ModelError(f"{prefix}: no GGUF files in {excerpt(folder)}")
    elif (tag or one) and (picked := file_for_tag(sets, tag)):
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
    return Location(parts[0].name, parts, RepositoryWithoutVocabulary(repository), missing=missing)


def file_for_tag(files: list[str], tag: str | None) -> str | None:
    """The file that a tag such as Q4_K_M selects (`find_best_model` in llama.cpp's common/download.cpp).

    `files` must be sorted, and list only the first part of a split model.
    """
    models = [file for file in files if not _is_companion(file)]
    # `latest` is how Ollama lists a model that was pulled without a tag.
    if tag is None or tag.lower() == "latest":
        picked = (_first_with(models, default) for default in _DEFAULT_TAGS)
        return next(filter(None, [*picked, *models]), None)
    return _first_with(models, tag)


def is_projector(file: str) -> bool:
    return "mmproj" in file.rpartition("/")[2].lower()


def _with_tag(files: list[str], tag: str) -> list[str]:
    """All that have the tag between any separators. Q4_K fits neither IQ4_K nor Q4_K_M."""
    fits = re.compile(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)", re.IGNORECASE).search
    return [file for file in files if fits(file) and not is_projector(file)]


def _is_companion(file: str) -> bool:
    return is_projector(file) or any(word in file.rpartition("/")[2] for word in COMPANION_FILE_WORDS)


def _first_with(models: list[str], tag: str) -> str | None:
    fits = re.compile(rf"(?:^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE).search
    if found := next(filter(fits, models), None):
        return found
    # llama.cpp finds no match in model_Q4_0.gguf or Q4_0/model.gguf. We accept such a file if it is the only one.
    loose = _with_tag(models, tag)
    return loose[0] if len(loose) == 1 else None
