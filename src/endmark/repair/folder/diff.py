"""Shows a repair of a source's files as a unified diff."""

import difflib
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from itertools import takewhile
from operator import eq

from endmark.formats.hf.files import Files, read_bytes
from endmark.text import excerpt

_LONGEST_LINE = 400
_CONTEXT = 2
# difflib's time grows with the square of this, where lines repeat as they do in tokenizer.json.
_MOST_LINES = 2000


def unified_diff(files: Files, contents: Mapping[str, bytes | None]) -> Iterator[str]:
    """The lines of the diff, escaped and truncated so that they are safe to print."""
    for name, new in sorted(contents.items()):
        old = read_bytes(files, name)
        yield excerpt("--- /dev/null" if old is None else f"--- a/{name}", _LONGEST_LINE)
        yield excerpt("+++ /dev/null" if new is None else f"+++ b/{name}", _LONGEST_LINE)
        if old and new and old.startswith(BOM_UTF8) and not new.startswith(BOM_UTF8):
            yield "\\ The byte order mark is removed"
        old_lines, new_lines = ((data or b"").decode("utf-8-sig").splitlines() for data in (old, new))
        yield from (excerpt(line, _LONGEST_LINE) for line in _hunks(old_lines, new_lines))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    """difflib gets only the stretch between the first change and the last."""
    start = _common_length(old, new)
    end = max(0, _common_length(old[start:][::-1], new[start:][::-1]) - _CONTEXT)
    start = max(0, start - _CONTEXT)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if min(len(old), len(new)) > _MOST_LINES:
        yield f"\\ Changes from line {start + 1:,} to line {start + len(old):,} are not shown"
        return
    for line in list(difflib.unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]:
        is_heading = line.startswith("@@")
        yield re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), line) if is_heading else line


def _common_length(one: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
