"""Decides whether a file may be changed in place, and keeps other processes away from it during the change."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from endmark.errors import InPlaceRefused, OllamaBlob
from endmark.locate.location import real
from endmark.locate.record_paths import folder_of


def is_in_hub_cache(given: Path) -> bool:
    paths = (path.absolute().as_posix() for path in (given, real(given)))
    return any(re.search(r"(^|/)models--[^/]+/(blobs|snapshots)/", path) for path in paths)


def refuse_unsafe(given: Path) -> None:
    path = real(given)
    status = path.stat()
    if is_in_hub_cache(given):
        raise InPlaceRefused(f"{given} is a blob in the hub's cache, which names it by its hash")
    if re.fullmatch(r"sha256[-:][0-9a-f]{64}", path.name):
        raise OllamaBlob(given)
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise InPlaceRefused(f"{given} is read-only")
    if status.st_nlink > 1:
        raise InPlaceRefused(f"{given} has other hard links, which would change with it")


@contextmanager
def lock_folder_of(target: Path) -> Iterator[None]:
    """Take the lock on the target's folder, waiting for any other repair in it.

    A lock on the file itself would be lost when the file is replaced by a rename.
    """
    if sys.platform == "win32":
        while True:
            with suppress(FileExistsError):
                lock = os.open(folder_of(target) / ".endmark-lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                break
            time.sleep(0.1)
    else:
        lock = os.open(folder_of(target), os.O_RDONLY)
    try:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


@contextmanager
def opened_alone(model: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """Open the file for unbuffered writing, unless another process is known to have it open or memory-mapped.

    Also yields whether it is certain that no other process has. Only a Linux file lease gives that certainty. A search
    of the processes misses those of other users, and outside Linux it misses files that are only mapped.
    """
    with model.open("r+b", buffering=0) as file:
        leased = _lease(file)
        if leased is False or (leased is None and _is_seen_open(model)):
            raise InPlaceRefused(f"{model} is open in another process, such as a running engine")
        yield file, leased is True


def _lease(file: BinaryIO) -> bool | None:
    """Try to take a write lease, which makes any other process that opens the file wait.

    Returns False if the file is open elsewhere, and None where the system has no leases.
    """
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        # The holder is signalled when someone waits. SIGIO would kill us; SIGURG is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _is_seen_open(model: Path) -> bool:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            paths = [file.path for file in process.open_files()]
            paths += [region.path for region in process.memory_maps()] if sys.platform == "linux" else []
            if process.pid != os.getpid() and model in map(Path, paths):
                return True
    return False
