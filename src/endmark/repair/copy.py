"""Writes a repaired copy of a model: a complete file, or none."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from endmark.errors import ModelError, WriteError, reason
from endmark.gguf.header import Header

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the amount done and the total."""

_KERNEL_CHUNK = 64 << 20
_CHUNK = 1 << 20


@contextmanager
def replacing(target: Path, size: int, force: bool) -> Iterator[BinaryIO]:
    """A new file beside `target` that takes its name when the block ends well, and otherwise vanishes."""
    partial = target.parent / f".endmark-{os.urandom(4).hex()}.partial"
    try:
        refuse_existing(target, force)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise WriteError(f"{target}: no space left: it needs {size:,} bytes and {free:,} are free")
        with partial.open("xb") as stream:
            yield stream
        refuse_existing(target, force)
        partial.replace(target)
    except OSError as error:
        raise WriteError(f"{target}: cannot write: {reason(error)}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def refuse_existing(target: Path, force: bool) -> None:
    if target.exists() and not target.is_file():
        raise WriteError(f"{target}: not a regular file; -o takes the new file's name")
    if os.path.lexists(target) and not force:
        raise WriteError(f"{target}: already exists; --force overwrites it")


def write_copy(
    model: BinaryIO, header: Header, new_header: bytes, target: Path, force: bool, progress: Progress | None
) -> None:
    """`model` is the open file that `header` was read from."""
    size = header.file_size - header.data_start
    with replacing(target, len(new_header) + size, force) as output:
        output.write(new_header)
        copy_bytes(model, header.data_start, size, output, progress)


def copy_bytes(source: BinaryIO, start: int, size: int, output: BinaryIO, progress: Progress | None) -> None:
    output.flush()
    done = 0
    in_kernel = hasattr(os, "copy_file_range")
    while done < size:
        source.seek(start + done)
        if in_kernel:
            try:
                copied = os.copy_file_range(source.fileno(), output.fileno(), min(_KERNEL_CHUNK, size - done))
            except OSError:
                # Not every pair of file systems allows it. A real fault comes again on the plain path.
                copied = 0
            in_kernel = copied > 0
        elif not (copied := output.write(source.read(min(_CHUNK, size - done)))):
            raise ModelError(f"{source.name}: the file shrank while it was being copied")
        done += copied
        if progress:
            progress(done, size)
