"""Shared by the benchmarks: the tests' engines and models, the cost of a whole process, and turns."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

# As pip does on installing; an editable install may never have been compiled.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
ENDMARK = str(Path(sys.executable).with_name("endmark"))
# A child's peak memory starts at its parent's, so a small process does the starting.
_STARTER = """
import os, sys
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float


def once(command, statuses=(0, 1)):
    """The cost of a command and its children."""
    start = time.perf_counter()
    starter = [sys.executable, "-S", "-c", _STARTER, *map(str, command)]
    printed = subprocess.run(starter, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout
    status, cpu, megabytes = map(float, printed.split())
    if status not in statuses:
        sys.exit(f"{command} exited with {status}")
    return Cost(cpu, time.perf_counter() - start, megabytes)


def median_cost(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def side_by_side(commands, runs=7, before=None):
    """The median cost of each command. They take turns, so that a busy moment hits them alike."""
    costs = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            if before:
                before(name)
                os.sync()
            costs[name].append(once(command))
    return {name: median_cost(measured) for name, measured in costs.items()}


def in_turns(seconds, *measures):
    """The results of as many rounds as fit. The order turns, so that no measure always comes first."""
    results, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        first = len(results)
        order = [(first + step) % len(measures) for step in range(len(measures))]
        results.append({number: measures[number]() for number in order})
    return results


def ratio(results, number):
    """The median ratio to the first measure in the same round, with its 95% interval by order statistics."""
    ratios = sorted(each[number] / each[0] for each in results)
    low = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return f"{statistics.median(ratios):.3f} ({ratios[low]:.3f} to {ratios[-1 - low]:.3f}, {len(ratios)} rounds)"


def row(what, value, bound=""):
    print(f"| {what} | {value} | {bound} |", flush=True)
