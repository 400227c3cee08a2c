"""Writes a repaired model under a new name, with its other parts and its Modelfile: all of them, or none."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from endmark.errors import FileChanged, UsageError, WriteError, reason
from endmark.gguf.header import Header
from endmark.locate.location import LocalPart, Location, Part, numbered, part_names
from endmark.repair.copy import Progress, copy_bytes, refuse_existing, staged
from endmark.repair.modelfile import modelfile


def output_paths(location: Location, output: Path, force: bool) -> list[Path]:
    """The files that a repair will write, the model's first. Refuses those that may not be written."""
    names = [output.name]
    if (count := len(location.parts)) > 1:
        refuse_existing(output, force=True)
        names = part_names(output.name)
        names = names if len(names) == count else numbered(output.name.removesuffix(".gguf"), count)
    names += [f"{output.name.removesuffix('.gguf')}.Modelfile"] if location.ollama else []
    paths = [output.parent / name for name in names]
    own = [part.path for part in location.parts if isinstance(part, LocalPart)]
    for path in paths:
        with suppress(OSError):
            if any(map(path.samefile, own)):
                raise UsageError(f"{path} is the model itself; -o needs another name, or use --in-place")
        refuse_existing(path, force)
    return paths


def write_output(
    location: Location,
    header: Header,
    new_header: Sequence[bytes],
    paths: list[Path],
    force: bool,
    progress: Progress | None,
) -> None:
    size = header.file_size - header.data_start
    # The stack unwinds last in, first out, so the first part appears only once the rest are there.
    with ExitStack() as stack:
        partial = stack.enter_context(staged(paths[0], sum(map(len, new_header)) + size, force))
        if location.ollama:
            text = modelfile(location.ollama, paths[:-1]).encode(errors="replace")
            stack.enter_context(staged(paths[-1], len(text), force)).write_bytes(text)
        _copy(location.parts[0], partial, paths[0], progress, header, new_header)
        for part, path in zip(location.parts[1:], paths[1:], strict=False):
            partial = stack.enter_context(staged(path, 0, force))
            if not _linked(part, partial):
                _copy(part, partial, path, progress)


def _linked(part: Part, target: Path) -> bool:
    """Later parts are never edited, so they can share their bytes with the originals."""
    with suppress(OSError):
        if isinstance(part, LocalPart):
            os.link(part.path.resolve(), target)
            return True
    return False


def _copy(
    part: Part,
    partial: Path,
    target: Path,
    progress: Progress | None,
    header: Header | None = None,
    new_header: Sequence[bytes] = (),
) -> None:
    with part.open() as (stream, size):
        if header and not (size == header.file_size and all(stream.read(len(p)) == p for p in header.pieces)):
            raise FileChanged(f"{part.name}: the file changed while it was being read")
        start = header.data_start if header else 0
        try:
            with partial.open("xb") as output:
                output.writelines(new_header)
                copy_bytes(stream, start, size - start, output, progress)
        except OSError as error:
            raise WriteError(f"{target}: cannot write: {reason(error)}") from error
