"""A container's limits, from files as Linux writes them, on a host with 32 cores and 64 GiB."""

import os
from types import SimpleNamespace

import psutil
import pytest

from endmark.backends import machine

QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64 if logical else 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 << 30))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("LLAMA_ARG_THREADS", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "4800000 100000"}, 32),
        ({QUOTA: -1, PERIOD: 100000}, 32),
        ({QUOTA: 150000, PERIOD: 50000}, 3),
    ],
)
def test_threads_keep_to_a_cpu_quota(limit, files, threads):
    limit(files)
    assert machine.default_threads() == threads


def test_threads_keep_to_the_allowed_cores_unless_they_are_named(limit, monkeypatch):
    limit({"cpu.max": "400000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 6})
    assert machine.default_threads() == 3
    monkeypatch.setenv("LLAMA_ARG_THREADS", "8")
    assert machine.default_threads() == 8


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 64),
        ({"memory.max": "max"}, 64),
        ({"memory.max": 2 << 30}, 2),
        ({"memory/memory.limit_in_bytes": 9223372036854771712}, 64),
        ({"memory/memory.limit_in_bytes": 3 << 30}, 3),
    ],
)
def test_memory_keeps_to_a_limit(limit, files, gibibytes):
    limit(files)
    assert machine.memory_limit() == gibibytes << 30
