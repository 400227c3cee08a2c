"""Untrusted text made safe to show, and to paste into a shell."""

import os
import re
import shlex
import sys
from collections.abc import Iterable

_SHOWN_LENGTH = 80
_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=+-][\w./\\:=+@~-]*")
# What PowerShell acts on between double quotes. It takes curly quotes for straight ones.
_LIVE_IN_POWERSHELL = re.compile(r"[`“”„]|\$(?=[\w({?^$:])")
# What the runners of GitHub, Azure and TeamCity obey anywhere in a line, and what GitHub's obeys at a line's start.
INLINE_COMMAND = re.compile(r"##(?=(?:vso|teamcity)?\[)")
_LEADING_COMMAND = re.compile(r"(^|\r)([^\S\r\n]*)::", re.MULTILINE)


def printable(text: str) -> str:
    """Escape whatever a terminal would act on: controls, line breaks and direction marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def excerpt(text: str, length: int = _SHOWN_LENGTH) -> str:
    """A printable start of `text`, for values whose length a file controls."""
    return printable(text[:length]) + ("..." if len(text) > length else "")


def listed(items: Iterable[str], most: int = 8) -> str:
    """`a, b and c`, with a count in place of a long tail."""
    names = list(items)
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def common_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths.


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def harmless(text: str) -> str:
    """A model's text and a file's name must not become commands when a CI job logs them."""
    return _LEADING_COMMAND.sub(r"\1\2\\x3a:", INLINE_COMMAND.sub("## ", text))


def command_line(words: list[str]) -> str:
    """A command that can be pasted into this system's shell."""
    line = shell_command(words)
    # An empty pair of quotes leaves the shell's word as it is, where `harmless` would change it.
    return INLINE_COMMAND.sub("##''", line) if sys.platform != "win32" else line


def shell_command(words: Iterable[str]) -> str:
    return " ".join(map(_quoted_for_windows if sys.platform == "win32" else shlex.quote, words))


def _quoted_for_windows(word: str) -> str:
    """For cmd and PowerShell. `subprocess.list2cmdline` is for no shell, and leaves `<`, `|` and `&` bare."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A program reads backslashes before a quote in pairs. To cmd, `\"` would end the quoted text, and `""` does not.
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""')
    return '"' + _LIVE_IN_POWERSHELL.sub(r"`\g<0>", escaped) + '"'
