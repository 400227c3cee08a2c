"""Copies bytes quickly, and writes output files that appear complete or not at all."""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO, TypeAlias

from endmark.advice import Command
from endmark.errors import ModelError, WriteError, reason
from endmark.locate.location import Stream

Progress: TypeAlias = Callable[[int, int], None]
"""Called with the amount done and the total."""

_KERNEL_CHUNK = 64 << 20
_CHUNK = 1 << 20
# Modes of `fallocate`, from linux/falloc.h.
_FALLOC_FL_KEEP_SIZE = 0x01
FALLOC_FL_COLLAPSE_RANGE = 0x08
FALLOC_FL_INSERT_RANGE = 0x20
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)


@contextmanager
def staged(target: Path, size: int, force: bool) -> Iterator[Path]:
    """Yield a temporary path beside `target`. It is renamed to `target` on success, and removed on failure."""
    partial = target.parent / f".endmark-{os.urandom(4).hex()}.partial"
    try:
        refuse_existing(target, force)
        require_space(target, size)
        yield partial
        refuse_existing(target, force)
        partial.replace(target)
    except OSError as error:
        raise WriteError(f"{target}: cannot write: {reason(error)}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def refuse_existing(target: Path, force: bool) -> None:
    if os.path.exists(target) and not target.is_file():  # noqa: PTH110 - Path.exists raises on a bad name.
        raise WriteError(f"{target}: not a regular file; -o takes the new file's name")
    if os.path.lexists(target) and not force:
        raise WriteError(f"{target}: already exists; --force overwrites it")


def interrupted_output(target: Path) -> WriteError:
    """The error for an output that has a journal. The command is a hint, as it is not for the model being repaired."""
    return WriteError(f"{target}: a repair of it was interrupted; run {Command('undo').hint} on it first")


def require_space(target: Path, size: int) -> None:
    if (free := shutil.disk_usage(target.parent).free) < size:
        raise WriteError(f"{target}: no space left: it needs {size:,} bytes and {free:,} are free")


def copy_bytes(source: Stream, start: int, size: int, output: BinaryIO, progress: Progress | None) -> None:
    output.flush()
    done, base = 0, output.tell()
    if size > _KERNEL_CHUNK:
        # A new header shifts the data against page boundaries, which slows the copy. Preallocating makes up for that.
        fallocate(output, _FALLOC_FL_KEEP_SIZE, base, size)
    in_kernel = hasattr(os, "copy_file_range")
    while done < size:
        source.seek(start + done)
        output.seek(base + done)
        if in_kernel and isinstance(source, FileIO):
            try:
                copied = os.copy_file_range(
                    source.fileno(), output.fileno(), min(_KERNEL_CHUNK, size - done), start + done, base + done
                )
            except OSError:
                # Not every pair of file systems supports it. A real I/O error will recur in the plain copy.
                copied = 0
            in_kernel = copied > 0
        elif not (copied := output.write(source.read(min(_CHUNK, size - done)))):
            raise ModelError("the model shrank while it was being copied")
        done += copied
        if progress:
            progress(done, size)


def fallocate(file: BinaryIO, mode: int, start: int, size: int) -> bool:
    """Call Linux's `fallocate`. Returns False where the system or the file system does not support the mode.

    `os.posix_fallocate` takes no mode, and writes every block where a file system lacks the call.
    """
    if sys.platform != "linux":
        return False
    import ctypes

    library = ctypes.CDLL(None, use_errno=True)
    call = getattr(library, "fallocate64", None) or library.fallocate
    call.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    if call(file.fileno(), mode, start, size) == 0:
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code))
