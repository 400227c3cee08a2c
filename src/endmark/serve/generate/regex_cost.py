"""Estimates what a JSON schema's `pattern` costs as a grammar. No I/O.

Grammar sampling tracks every way in which the text so far can match, for every token of the vocabulary. Most patterns
match in one way, however long they are. A counted repetition that can be split at any letter matches in thousands.
"""

import re
import warnings
from functools import lru_cache, reduce
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

# The engine treats a larger upper bound as unbounded.
MOST_REPEATS = 2000
# In a sequence, each generated character opens at most one more way, so a typical text length bounds the count.
_USUAL_LENGTH = 50
# The ways through consecutive optional parts multiply, which becomes slow after a few.
_HARMLESS_SKIPS = 3
_LAST_CHARACTER = 0xFFFF
_ANY_CHARACTER = -1
_CATEGORIES = {
    name: sum(1 << code for code in range(128) if re.match(escape, chr(code)))
    for name, escape in {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}.items()
}


class _RegexPart(NamedTuple):
    """A summary of part of a regex. Sets of characters are bit masks."""

    first: int = 0
    """The characters that it can start with."""
    continuations: int = 0
    """The characters with which it can continue at a point where it could also end."""
    is_optional: bool = True
    places: int = 0
    """Its number of characters, with counted repetitions expanded."""
    ways: int = 1
    skips: int = 1
    """How many optional parts in a row can take the same character."""


@lru_cache(maxsize=1024)
def ways_to_match(pattern: str) -> int:
    """A rough upper bound. It is 1 for a pattern that cannot be parsed, which is left for the engine to reject."""
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = _sequence(_parser.parse(pattern))
    except (re.error, OverflowError, ValueError):
        return 1
    return whole.ways * max(1, whole.skips - _HARMLESS_SKIPS) ** 2


def _sequence(items: Any) -> _RegexPart:
    return reduce(_followed_by, (_part(kind.name, value) for kind, value in items), _RegexPart())


def _part(kind: str, value: Any) -> _RegexPart:
    if kind in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
        return _RegexPart(first=_characters(kind, value), is_optional=False, places=1)
    if kind.endswith("_REPEAT"):
        return _repeated(_sequence(value[2]), value[0], value[1])
    if kind == "BRANCH":
        return reduce(_either, map(_sequence, value[1]))
    return _sequence(value[3]) if kind == "SUBPATTERN" else _RegexPart()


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


def _followed_by(left: _RegexPart, right: _RegexPart) -> _RegexPart:
    ways, skips = max(left.ways, right.ways), max(left.skips, right.skips)
    if left.continuations & right.first:
        ways = left.ways + min(right.places, _USUAL_LENGTH * right.ways)
        skips = left.skips + right.skips if right.is_optional else skips
    return _RegexPart(
        first=left.first | (right.first if left.is_optional else 0),
        continuations=right.continuations | (left.continuations if right.is_optional else 0),
        is_optional=left.is_optional and right.is_optional,
        places=left.places + right.places,
        ways=ways,
        skips=skips,
    )


def _either(one: _RegexPart, other: _RegexPart) -> _RegexPart:
    first, is_optional = one.first | other.first, one.is_optional or other.is_optional
    may_be_a_prefix = one.first & other.first and max(one.places, other.places) > 1
    return _RegexPart(
        first=first,
        continuations=one.continuations | other.continuations | (first if is_optional or may_be_a_prefix else 0),
        is_optional=is_optional,
        places=one.places + other.places,
        ways=max(one.ways, other.ways),
        skips=max(one.skips, other.skips),
    )


def _repeated(body: _RegexPart, least: int, most: int) -> _RegexPart:
    copies = most if most <= MOST_REPEATS else least + 1
    is_ambiguous = most > 1 and body.continuations & body.first
    return _RegexPart(
        first=body.first,
        continuations=body.continuations | (body.first if least < most else 0),
        is_optional=body.is_optional or least == 0,
        places=body.places * copies,
        ways=body.places * copies if is_ambiguous else body.ways,
        skips=body.skips * (copies if body.is_optional else 1),
    )
