"""Results to standard output; progress and failures to standard error."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from typer import echo

from endmark.repair.copy import Progress


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        echo(line, color=False if os.environ.get("NO_COLOR") else None)


def print_json(document: Any) -> None:
    echo(json.dumps(document, indent=2))


def print_failure(error: Exception) -> None:
    echo(f"endmark: {error}", err=True)


def command_line(words: list[str]) -> str:
    """A command that can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


@contextmanager
def progress_bar(label: str, in_bytes: bool = True) -> Iterator[Progress | None]:
    """A bar that appears at the first report of progress, where standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    amount = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
    columns = (label, progress.BarColumn(), amount, progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    finally:
        bar.stop()
