"""Linux's `fallocate`. `os.posix_fallocate` has no modes, and writes every block where a file system lacks the call."""

import errno
import os
import sys
from typing import BinaryIO

RESERVE = 0x01
COLLAPSE = 0x08
INSERT = 0x20
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)


def fallocate(file: BinaryIO, mode: int, start: int, size: int) -> bool:
    """False where the system cannot do it."""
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
