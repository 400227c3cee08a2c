"""Replaces the header of a GGUF in place, by the cheapest method that the file system supports."""

import os
import shutil
import sys
from pathlib import Path
from typing import BinaryIO, Literal

from endmark.errors import InPlaceRefused
from endmark.repair.copy import (
    FALLOC_FL_COLLAPSE_RANGE,
    FALLOC_FL_INSERT_RANGE,
    Progress,
    copy_bytes,
    fallocate,
    require_space,
)
from endmark.repair.durable_io import create_like, scratch_path, sync, sync_folder

Method = Literal["overwritten", "resized", "copied"]


def block_size(model: Path) -> int:
    return os.statvfs(model).f_bsize if sys.platform == "linux" else 4096


def replace_header(
    model: Path, file: BinaryIO, header: bytes, data_size: int, progress: Progress | None, *, is_unused: bool
) -> Method:
    """Write `header` before the tensor data, which is the file's last `data_size` bytes.

    That stays true at every step, so the call is safe to repeat after an interruption. Unless the file `is_unused` for
    certain, it is copied and renamed, so that an engine that has it memory-mapped keeps the old one.
    """
    old_size = os.fstat(file.fileno()).st_size - data_size
    growth = len(header) - old_size
    if not is_unused or (growth and not _resize(file, growth)):
        _copy_and_rename(model, file, header, old_size, data_size, progress)
        return "copied"
    file.seek(0)
    unwritten = memoryview(header)
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]
    sync(file)
    return "resized" if growth else "overwritten"


def _resize(file: BinaryIO, growth: int) -> bool:
    """Add or drop whole blocks at the start of the file, as ext4 and XFS can."""
    return fallocate(file, FALLOC_FL_INSERT_RANGE if growth > 0 else FALLOC_FL_COLLAPSE_RANGE, 0, abs(growth))


def _copy_and_rename(
    model: Path, file: BinaryIO, header: bytes, data_start: int, data_size: int, progress: Progress | None
) -> None:
    require_space(model, len(header) + data_size)
    scratch, status = scratch_path(model), model.stat()
    try:
        with create_like(model, scratch) as copy:
            created = scratch.stat()
            if (created.st_uid, created.st_gid) != (status.st_uid, status.st_gid):
                raise InPlaceRefused(f"{model} must be copied to be repaired here, and the copy cannot keep its owner")
            copy.write(header)
            copy_bytes(file, data_start, data_size, copy, progress)
            copy.flush()
            shutil.copystat(model, scratch)
            os.utime(scratch)
            sync(copy)
        if sys.platform == "win32":
            file.close()  # An open file cannot be replaced there.
        scratch.replace(model)
    finally:
        scratch.unlink(missing_ok=True)
    sync_folder(model.parent)
