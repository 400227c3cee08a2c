"""Changes one value in the text of a JSON file. Every other byte stays: order, indentation and line ends."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_GAP = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    key: str
    key_start: int
    start: int
    end: int


def with_value(text: str, path: Sequence[str], value: Any) -> str:
    """Set the value at `path`. Every key but the last must name an existing object; the last is added if absent."""
    opening = _after_gap(text, 0)
    for key in path[:-1]:
        opening = {member.key: member for member in _members(text, opening)}[key].start
    members = list(_members(text, opening))
    encoded = json.dumps(value, ensure_ascii=False)
    # Of two members with one key, readers take the last.
    if member := {member.key: member for member in members}.get(path[-1]):
        return (
            text
            if json.loads(text[member.start : member.end]) == value
            else text[: member.start] + encoded + text[member.end :]
        )
    entry = f"{json.dumps(path[-1])}: {encoded}"
    if not members:
        return text[: opening + 1] + entry + text[opening + 1 :]
    indent = text[opening + 1 : members[0].key_start] or " "
    return f"{text[: members[-1].end]},{indent}{entry}{text[members[-1].end :]}"


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _members(text: str, opening: int) -> Iterator[_Member]:
    end = opening + 1
    while text[key_start := _after_gap(text, end)] != "}":
        key, end = _DECODER.raw_decode(text, key_start)
        start = _after_gap(text, end)
        end = _DECODER.raw_decode(text, start)[1]
        yield _Member(key, key_start, start, end)
