"""The cores and the memory that this process may use."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

# A container's limit, in versions 2 and 1 of Linux's control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def threads_in_environment() -> int | None:
    """As llama-server reads it."""
    threads = os.environ.get("LLAMA_ARG_THREADS", "")
    return int(threads) if threads.isdecimal() else None


def default_threads() -> int:
    """One for each physical core, because two threads on one core share its vector units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return threads_in_environment() or min(cores, allowed)


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file holds "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)
