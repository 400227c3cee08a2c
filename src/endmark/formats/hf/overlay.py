"""A view of a model's files with some replaced or removed, to check a repair before anything is written."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from endmark.errors import WriteError, reason
from endmark.formats.hf.files import TOKENIZER_FILES, Files

_BESIDE_A_TOKENIZER = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


@dataclass(frozen=True)
class _Overlay:
    base: Files
    changed: Mapping[str, Path | None]

    @property
    def name(self) -> str:
        return self.base.name

    def path(self, file: str) -> Path | None:
        return self.changed[file] if file in self.changed else self.base.path(file)

    def has(self, file: str) -> bool:
        return self.changed[file] is not None if file in self.changed else self.base.has(file)

    def children(self, folder: str) -> list[str]:
        names = {*self.base.children(folder), *(file for file in self.changed if file.rpartition("/")[0] == folder)}
        return sorted(name for name in names if self.changed.get(name, name))


@dataclass(frozen=True)
class WithTokenizerOf:
    """An adapter's files, with its base model's tokenizer in place of the one that it lacks."""

    adapter: Files
    base: Files

    @property
    def name(self) -> str:
        return self.adapter.name

    def path(self, file: str) -> Path | None:
        return self._holder(file).path(file)

    def has(self, file: str) -> bool:
        return self._holder(file).has(file)

    def children(self, folder: str) -> list[str]:
        return self.adapter.children(folder)

    def _holder(self, file: str) -> Files:
        is_of_tokenizer = file in TOKENIZER_FILES or file in _BESIDE_A_TOKENIZER
        return self.base if is_of_tokenizer and not self.adapter.has(file) else self.adapter


@contextmanager
def overlaid(base: Files, contents: Mapping[str, bytes | None]) -> Iterator[Files]:
    """The files of `base` with `contents` in place of its own. A content of None removes the file."""
    with tempfile.TemporaryDirectory() as scratch:
        changed: dict[str, Path | None] = dict.fromkeys(contents)
        for number, (name, content) in enumerate(contents.items()):
            if content is not None:
                changed[name] = path = Path(scratch, str(number))
                try:
                    path.write_bytes(content)
                except OSError as error:
                    raise WriteError(f"{scratch}: cannot write: {reason(error)}") from error
        yield _Overlay(base, changed)
