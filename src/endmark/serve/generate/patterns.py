"""Estimates what a JSON schema's `pattern` costs as a grammar. No I/O.

A grammar follows every way in which the text so far can match, for every token of the vocabulary. That is one way
for most patterns, however long. It is thousands where a counted repetition can be split at any letter.
"""

import re
import warnings
from functools import lru_cache, reduce
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

# The engine takes a greater upper bound for none.
MOST_REPEATS = 2000
# In a sequence, each character that is written opens one more way, so far fewer are open than there are places.
_USUAL_LENGTH = 50
# The ways through a row of optional parts multiply, which starts to tell after a few.
_HARMLESS_SKIPS = 3
_LAST_CHARACTER = 0xFFFF
_ANY_CHARACTER = -1
_CATEGORIES = {
    name: sum(1 << code for code in range(128) if re.match(escape, chr(code)))
    for name, escape in {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}.items()
}


class _Part(NamedTuple):
    """Part of a pattern. A set of characters has one bit for each."""

    first: int = 0
    """The characters that it can start with."""
    further: int = 0
    """Those with which it can go on where it could also end."""
    is_optional: bool = True
    places: int = 0
    """Its characters, with counted repetitions written out."""
    ways: int = 1
    skips: int = 1
    """How many optional parts in a row can take the same character."""


@lru_cache(maxsize=1024)
def ways_to_match(pattern: str) -> int:
    """A rough upper bound. It is 1 for a pattern that cannot be read, which is for the engine to refuse."""
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = _sequence(_parser.parse(pattern))
    except (re.error, OverflowError, ValueError):
        return 1
    return whole.ways * max(1, whole.skips - _HARMLESS_SKIPS) ** 2


def _sequence(items: Any) -> _Part:
    return reduce(_followed_by, (_part(kind.name, value) for kind, value in items), _Part())


def _part(kind: str, value: Any) -> _Part:
    if kind in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
        return _Part(first=_characters(kind, value), is_optional=False, places=1)
    if kind.endswith("_REPEAT"):
        return _repeated(_sequence(value[2]), value[0], value[1])
    if kind == "BRANCH":
        return reduce(_either, map(_sequence, value[1]))
    return _sequence(value[3]) if kind == "SUBPATTERN" else _Part()


def _characters(kind: str, value: Any) -> int:
    if kind == "LITERAL":
        return _characters("RANGE", (value, value))
    if kind == "NOT_LITERAL":
        return ~_characters("LITERAL", value)
    if kind == "RANGE":
        low, high = (min(int(end), _LAST_CHARACTER) for end in value)
        return (2 << high) - (1 << low)
    if kind == "CATEGORY":
        members = _CATEGORIES[value.name.rpartition("_")[2]]
        return ~members if "_NOT_" in value.name else members
    if kind == "IN":
        members = reduce(int.__or__, (_characters(each.name, its) for each, its in value if each.name != "NEGATE"))
        return ~members if value[0][0].name == "NEGATE" else members
    return _ANY_CHARACTER


def _followed_by(left: _Part, right: _Part) -> _Part:
    ways, skips = max(left.ways, right.ways), max(left.skips, right.skips)
    if left.further & right.first:
        ways = left.ways + min(right.places, _USUAL_LENGTH * right.ways)
        skips = left.skips + right.skips if right.is_optional else skips
    return _Part(
        first=left.first | (right.first if left.is_optional else 0),
        further=right.further | (left.further if right.is_optional else 0),
        is_optional=left.is_optional and right.is_optional,
        places=left.places + right.places,
        ways=ways,
        skips=skips,
    )


def _either(one: _Part, other: _Part) -> _Part:
    first, is_optional = one.first | other.first, one.is_optional or other.is_optional
    may_be_a_prefix = one.first & other.first and max(one.places, other.places) > 1
    return _Part(
        first=first,
        further=one.further | other.further | (first if is_optional or may_be_a_prefix else 0),
        is_optional=is_optional,
        places=one.places + other.places,
        ways=max(one.ways, other.ways),
        skips=max(one.skips, other.skips),
    )


def _repeated(body: _Part, least: int, most: int) -> _Part:
    copies = most if most <= MOST_REPEATS else least + 1
    is_ambiguous = most > 1 and body.further & body.first
    return _Part(
        first=body.first,
        further=body.further | (body.first if least < most else 0),
        is_optional=body.is_optional or least == 0,
        places=body.places * copies,
        ways=body.places * copies if is_ambiguous else body.ways,
        skips=body.skips * (copies if body.is_optional else 1),
    )
