"""Access to the files of a Hugging Face model, and a JSON reader whose errors name the file and the field."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Protocol, TypeVar

from endmark.errors import SourceError, reason
from endmark.text import excerpt

# Naming one of these files means the source model alone, in a folder that also holds GGUFs.
SOURCE_BESIDE_GGUFS = ("config.json", "adapter_config.json")
# The largest tokenizers in use have 35 MB, and 2 million values.
MAX_FILE_BYTES = 128 << 20
MAX_VALUES = 8_000_000

# Any one of these JSON files makes a folder a source model.
_MODEL_FILE_STEMS = (
    *("tokenizer", "tokenizer_config", "special_tokens_map"),
    *("config", "generation_config", "modules", "adapter_config"),
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "tokenizer.model")
_T = TypeVar("_T")
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a number"}


class Files(Protocol):
    """A folder or a hub repository. File names are relative and use `/`."""

    @property
    def name(self) -> str: ...

    def path(self, file: str) -> Path | None:
        """A local copy of `file`, or None if there is no such file."""

    def has(self, file: str) -> bool:
        """Whether the file exists. This does not download it."""

    def children(self, folder: str) -> list[str]: ...


@dataclass(frozen=True)
class Folder:
    root: Path
    named_by: str = ""
    """The config file by which the user named the model, to tell it from GGUFs in the same folder."""

    @property
    def name(self) -> str:
        return str(self.root / self.named_by)

    def path(self, file: str) -> Path | None:
        path = self.root / file
        return path if path.is_file() else None

    def has(self, file: str) -> bool:
        return os.path.isfile(self.root / file)  # noqa: PTH113 - Path.is_file raises where access is denied.

    def children(self, folder: str) -> list[str]:
        return sorted(f"{folder}/{path.name}" for path in (self.root / folder).glob("*"))


@dataclass(frozen=True)
class Node:
    """A value in a JSON file, with its path for error messages. An absent field and null both have the value None."""

    value: Any
    file: str
    place: str = ""
    source: str = ""

    def __getitem__(self, key: str) -> "Node":
        return self._child(self.get(dict, {}).get(key), f".{key}")

    def __contains__(self, key: str) -> bool:
        return key in self.get(dict, {})

    def __bool__(self) -> bool:
        return self.value is not None

    def items(self) -> list["Node"]:
        return [self._child(item, f"[{index}]") for index, item in enumerate(self.get(list, []))]

    def one_or_more(self) -> list["Node"]:
        return self.items() if self.value is None or isinstance(self.value, list) else [self]

    def get(self, kind: type[_T], default: _T) -> _T:
        return default if self.value is None else self.require(kind)

    def require(self, kind: type[_T]) -> _T:
        if kind is int and isinstance(self.value, float) and self.value.is_integer():
            return kind(self.value)  # type: ignore[call-arg]
        if type(self.value) is not kind:
            raise self.wrong(_TYPE_NAMES[kind])
        return self.value

    def relative_path(self) -> str:
        """A folder that the file names, as a prefix for file names. It may not leave the source."""
        path = PureWindowsPath(self.get(str, ""))
        if path.anchor or ".." in path.parts or "\0" in str(path):
            raise self.wrong("a folder inside the model")
        return f"{PurePosixPath(*path.parts)}/" if path.parts else ""

    def wrong(self, expected: str) -> SourceError:
        found = excerpt(json.dumps(self.value), 40)
        place = excerpt(self.place.lstrip(".")) or "the content"
        return SourceError(f"{self.source}: {self.file}: {place} must be {expected}, not {found}")

    def _child(self, value: Any, step: str) -> "Node":
        return Node(value, self.file, self.place + step, self.source)


def has_source_files(files: Files) -> bool:
    return any(files.path(f"{stem}.json") for stem in _MODEL_FILE_STEMS)


def read_bytes(files: Files, file: str, size: int = -1) -> bytes | None:
    try:
        if (path := files.path(file)) is None:
            return None
        with path.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise SourceError(f"{files.name}: cannot read {excerpt(file)}: {reason(error)}") from error


def read_text(files: Files, file: str) -> str | None:
    try:
        path = files.path(file)
        if path is None:
            return None
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SourceError(f"{files.name}: {file} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SourceError(f"{files.name}: cannot read {file}: {reason(error)}") from error
    except UnicodeDecodeError as error:
        raise SourceError(f"{files.name}: {file} is not UTF-8 text; save it as UTF-8") from error
    if text.startswith("version https://git-lfs"):
        raise SourceError(f"{files.name}: {file} is a Git LFS pointer; run `git lfs pull`")
    return text


def read_json(files: Files, file: str) -> Node:
    text = read_text(files, file)
    if text and len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES:
        raise SourceError(f"{files.name}: {file} is past the limit of {MAX_VALUES:,} values")
    try:
        return Node(None if text is None else json.loads(text), file, source=files.name)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{files.name}: {file} is not valid JSON: {error}") from error
