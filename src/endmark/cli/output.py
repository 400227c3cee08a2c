"""Results to standard output; progress and failures to standard error."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from endmark.colours import unstyled
from endmark.errors import EndmarkError
from endmark.repair.copy import Progress
from endmark.text import INLINE_COMMAND, harmless


class RunnerCommand(str):
    """A line that is meant for the runner of a CI job."""


class HarmlessStream:
    """For standard error, to which logs and libraries write too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(harmless(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_lines(lines: Iterable[str]) -> None:
    # Of Windows' consoles, only Windows Terminal is sure to know the codes.
    capable = "WT_SESSION" in os.environ if sys.platform == "win32" else os.environ.get("TERM") != "dumb"
    coloured = capable and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for line in lines:
        print(line if isinstance(line, RunnerCommand) else harmless(line if coloured else unstyled(line)))


def print_json(document: Any) -> None:
    # Within a string, which is the only place for a #, the escape means the same.
    print(INLINE_COMMAND.sub(r"#\\u0023", json.dumps(document, indent=2)))


def print_failure(error: EndmarkError) -> None:
    # A command that still has no model cannot be pasted, so it is shown as a hint.
    print(f"endmark: {error.message.as_hints()}", file=sys.stderr)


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


def log_to_standard_error() -> None:
    import logging

    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("endmark").setLevel(logging.INFO)
