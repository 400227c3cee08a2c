"""The cores and the memory that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

# A container's limits, in versions 2 and 1 of Linux's control groups.
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_CPU_QUOTAS_AND_PERIODS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def threads_in_environment() -> int | None:
    """As llama-server reads it."""
    threads = os.environ.get("LLAMA_ARG_THREADS", "")
    return int(threads) if threads.isdecimal() else None


def default_threads() -> int:
    """One for each physical core, because two threads on one core share its vector units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    # A container sees all of the host's cores. More threads than its quota would use that up by spinning.
    for files in _CPU_QUOTAS_AND_PERIODS:
        if numbers := _container_limit(*files):
            quota, period = numbers
            limits.append(math.ceil(quota / period))
    return threads_in_environment() or min(limits)


def memory_limit() -> int:
    return min([psutil.virtual_memory().total, *(limit for file in _MEMORY_LIMITS for limit in _container_limit(file))])


def _container_limit(*files: str) -> list[int]:
    """Returns the numbers in these files, or none if there is no limit. Linux writes "max" or -1 for that."""
    with suppress(OSError):
        words = [word for file in files for word in (_CONTROL_GROUPS / file).read_text().split()]
        if all(map(str.isdecimal, words)):
            return list(map(int, words))
    return []
