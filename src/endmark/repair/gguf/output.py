"""Writes a repaired GGUF under a new name, together with its other parts and its Modelfile, or writes nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from endmark.errors import FileChanged, UsageError, WriteError, reason
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.writer import encode_header
from endmark.locate.loader import LocatedModel
from endmark.locate.location import LocalPart, Location, ModelPart, Stream, has_repair_file, numbered, part_names, real
from endmark.repair.copy import Progress, copy_bytes, interrupted_output, refuse_existing, staged
from endmark.repair.gguf.tensors import fetch_tensors, write_with_tensors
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
    own = {real(part.path) for part in location.parts if isinstance(part, LocalPart)}
    for path in paths:
        if real(path) in own:
            raise UsageError(f"{path} is the model itself; -o needs another name, or use --in-place")
        if has_repair_file(path, "journal"):
            raise interrupted_output(path)
        refuse_existing(path, force)
    return paths


def header_writer(
    model: LocatedModel, patches: Sequence[Patch], progress: Progress | None
) -> Callable[[Stream, int, BinaryIO], None]:
    """A function that takes a stream of the model's first part and its size, and writes that part with the edits."""
    location, header = model.location, model.header
    assert location is not None and header is not None
    tensors = fetch_tensors(model, patches)

    def write_first(stream: Stream, size: int, output: BinaryIO) -> None:
        if size != header.file_size or any(stream.read(len(piece)) != piece for piece in header.pieces):
            raise FileChanged(f"{location.name}: the file changed while it was being read")
        if tensors:
            write_with_tensors(stream, header, patches, tensors, output, progress)
        else:
            output.writelines(encode_header(header, patches))
            copy_bytes(stream, header.data_start, size - header.data_start, output, progress)

    return write_first


def write_output(
    model: LocatedModel, patches: Sequence[Patch], paths: list[Path], force: bool, progress: Progress | None
) -> None:
    location, header = model.location, model.header
    assert location is not None and header is not None
    write_first = header_writer(model, patches, progress)

    def write_later(stream: Stream, size: int, output: BinaryIO) -> None:
        copy_bytes(stream, 0, size, output, progress)

    # The stack unwinds last in, first out, so the first part appears only once the rest are there.
    with _note_on_interruption(location, paths[0]), ExitStack() as stack:
        partial = stack.enter_context(staged(paths[0], header.file_size, force))
        if location.ollama:
            text = modelfile(location.ollama, paths[:-1]).encode(errors="replace")
            stack.enter_context(staged(paths[-1], len(text), force)).write_bytes(text)
        _write(location.parts[0], partial, paths[0], write_first)
        for part, path in zip(location.parts[1:], paths[1:], strict=False):
            partial = stack.enter_context(staged(path, 0, force))
            if not _try_hard_link(part, partial):
                _write(part, partial, path, write_later)


@contextmanager
def _note_on_interruption(location: Location, output: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as interruption:
        interruption.add_note(f"{output} was not written, and {location.name} is unchanged")
        raise


def _try_hard_link(part: ModelPart, target: Path) -> bool:
    """The later parts of a split model are never edited, so they can be hard links to the originals."""
    with suppress(OSError):
        if isinstance(part, LocalPart):
            os.link(real(part.path), target)
            return True
    return False


def _write(part: ModelPart, partial: Path, target: Path, write: Callable[[Stream, int, BinaryIO], None]) -> None:
    with part.open() as (stream, size):
        try:
            mode = part.path.stat().st_mode & 0o666 | 0o200 if isinstance(part, LocalPart) else 0o666
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as output:
                write(stream, size, output)
                if target.exists():
                    # fsync takes longer than the copy, so it is used only when an existing file is replaced.
                    output.flush()
                    os.fsync(output.fileno())
        except OSError as error:
            raise WriteError(f"{target}: cannot write: {reason(error)}") from error
