"""Results to standard output; progress and failures to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from endmark.errors import EndmarkError
from endmark.repair.copy import Progress
from endmark.text import shell_command

# What the runners of GitHub, Azure and TeamCity obey anywhere in a line, and what GitHub's obeys at a line's start.
_INLINE_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)")
_LEADING_COMMAND = re.compile(r"(^|\r)([^\S\r\n]*)::", re.MULTILINE)


class RunnerCommand(str):
    """A line that is meant for the runner of a CI job."""


def harmless(text: str) -> str:
    """A model's text and a file's name must not become commands when a CI job logs them."""
    return _LEADING_COMMAND.sub(r"\1\2\\x3a:", _INLINE_COMMAND.sub("## ", text))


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
    print(_INLINE_COMMAND.sub(r"#\\u0023", json.dumps(document, indent=2)))


def print_failure(error: EndmarkError) -> None:
    # A command that still has no model cannot be pasted, so it is shown as a hint.
    print(f"endmark: {error.message.as_hints()}", file=sys.stderr)


def command_line(words: list[str]) -> str:
    """A command that can be pasted into this system's shell."""
    line = shell_command(words)
    # An empty pair of quotes leaves the shell's word as it is, where `harmless` would change it.
    return _INLINE_COMMAND.sub("##''", line) if sys.platform != "win32" else line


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


# Plain colour codes, because importing rich would add a third to the time of a check.
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_ANY_CODE = re.compile("\x1b\\[[0-9;]+m")


def style(text: str, *names: str) -> str:
    return f"\x1b[{';'.join(str(_CODES[name]) for name in names)}m{text}\x1b[0m"


def unstyled(text: str) -> str:
    return _ANY_CODE.sub("", text)
