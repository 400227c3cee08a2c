"""Crash-safe file operations for the undo record, the journal and the scratch file of a repair in place.

A `target` is a GGUF or a model folder. A `role` says which of its files is meant: `undo`, `journal` or `partial`.
"""

import os
import stat
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from endmark.locate.record_paths import folder_of, new_record_path, record_folders, record_path

_GIT_IGNORE = ".gitignore"


def write_durably(target: Path, role: str, data: bytes) -> None:
    """Replace the file atomically. Once this returns, the new content has been flushed to the disk."""
    scratch, path = scratch_path(target), record_path(target, role)
    try:
        with create_like(target, scratch) as file:
            file.write(data)
            sync(file)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_empty(target: Path, role: str) -> None:
    """Create or empty the file. In the undo record's folder that needs no space, so it works on a full disk."""
    path = record_path(target, role)
    if not path.exists():
        path = record_path(target, "undo").with_name(path.name)
    path.write_bytes(b"")
    sync_folder(path.parent)


def remove(target: Path, role: str) -> None:
    path = record_path(target, role)
    if os.path.lexists(path):
        path.unlink()
        sync_folder(path.parent)


def set_aside(target: Path, role: str) -> Path:
    """Rename the file to the first free one of `ROLE-old`, `ROLE-old-2` and so on."""
    roles = (f"{role}-old" if number == 1 else f"{role}-old-{number}" for number in count(1))
    free = next(old for old in roles if not os.path.lexists(record_path(target, old)))
    _make_folders(target)
    return record_path(target, role).replace(new_record_path(target, free))


def move_out_of_uploads(target: Path, role: str) -> None:
    """If the file lies beside the model, move it to the folder for records, which is never uploaded.

    This is a single rename, so a crash leaves the file in one place or the other.
    """
    path, in_record_folder = record_path(target, role), new_record_path(target, role)
    if os.path.lexists(path) and not os.path.lexists(in_record_folder):
        _make_folders(target)
        path.replace(in_record_folder)
        sync_folder(in_record_folder.parent)
        sync_folder(path.parent)


def scratch_path(target: Path) -> Path:
    _make_folders(target)
    return new_record_path(target, "partial")


def clean_up(target: Path) -> None:
    """Remove any scratch file that a killed process left, and the folders for records if they are empty."""
    while os.path.lexists(scratch := record_path(target, "partial")):
        scratch.unlink()
    folders = record_folders(target)
    with suppress(OSError):
        if folders and [path.name for path in folders[-1].iterdir()] == [_GIT_IGNORE]:
            (folders[-1] / _GIT_IGNORE).unlink()
    for folder in reversed(folders):
        with suppress(OSError):
            folder.rmdir()


def _make_folders(target: Path) -> None:
    """Create the folders for records with the mode and owner of the model's folder.

    Whoever may repair the model can then also undo the repair.
    """
    folders, status = record_folders(target), folder_of(target).stat()
    if not folders:
        return
    for folder in folders:
        if not folder.exists():
            folder.mkdir()
            _copy_owner(folder, status)
            with suppress(PermissionError):  # Not every file system has modes.
                folder.chmod(stat.S_IMODE(status.st_mode))
            sync_folder(folder.parent)
    ignore = folders[-1] / _GIT_IGNORE
    if not os.path.lexists(ignore) or not ignore.lstat().st_size:
        ignore.write_bytes(b"*\n")


def create_like(target: Path, path: Path) -> BinaryIO:
    """Create a file that is no more readable than the target, with the target's owner if we may set it."""
    path.unlink(missing_ok=True)
    status = target.stat()
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, status.st_mode & 0o666)
    _copy_owner(descriptor, status)
    return os.fdopen(descriptor, "wb")


def _copy_owner(created: Path | int, like: os.stat_result) -> None:
    if sys.platform != "win32":
        with suppress(PermissionError):
            os.chown(created, like.st_uid, like.st_gid)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)  # On macOS, fsync does not flush the drive's cache.


def sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
