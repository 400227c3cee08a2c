"""Tells an untrained row of the output table from a trained one. docs/measurements.md has the calibration."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import dist, hypot, isfinite
from typing import NamedTuple

from endmark.formats.token_rows import TokenRows, Vector

# Rows that training never chose move together, and stay this near, as a share of their length.
_COPY_DISTANCE = 0.018
# A short fine-tune can move a row only this far, and still teach the model to choose it.
_UNCERTAIN_DISTANCE = 0.03
# An ordinary token this near to the end-of-turn token is one that training never saw, even at four bits a weight.
_JUNK_DISTANCE = 0.3
# `resize_token_embeddings` puts a new row at the mean. This is its distance from that, as a share of an ordinary row's.
_MEAN_DISTANCE = 0.22
_ZERO_LENGTH = 0.001
_LEAST_ORDINARY_ROWS = 32


class UntrainedToken(NamedTuple):
    token: int
    twins: tuple[int, ...] = ()
    """The tokens whose rows are near copies of its own. The model cannot choose between them."""
    sign: str = ""
    """What else shows it, as the rest of a sentence about its row."""
    is_certain: bool = True


def find_untrained(rows: TokenRows, token: int, stops: Collection[int]) -> UntrainedToken | None:
    """A copy of a stop token's row does no harm, since either token ends the answer."""
    row, ordinary = rows.special.get(token), rows.ordinary
    if token >= rows.size:
        return UntrainedToken(token, sign="is absent")
    if row is None or not can_judge(rows):
        return None
    if hypot(*row) <= _ZERO_LENGTH * _median(hypot(*each) for each in ordinary):
        return UntrainedToken(token, sign="is zero")
    mean, spread = _mean_and_spread(ordinary)
    distances = {other: dist(row, rows.special[other]) for other in rows.special.keys() - {token, *stops}}
    length = _length(row, spread)
    if twins := tuple(sorted(other for other in distances if distances[other] <= _UNCERTAIN_DISTANCE * length)):
        return UntrainedToken(token, twins, is_certain=min(distances.values()) <= _COPY_DISTANCE * length)
    if dist(row, mean) <= _MEAN_DISTANCE * spread:
        return UntrainedToken(token, sign="is the mean of the other rows, where resize_token_embeddings put it")
    return None


def written_in_place_of(rows: TokenRows, token: int, written: Mapping[int, Vector]) -> set[int]:
    """Those of the tokens that a model wrote which it can hardly tell from `token`."""
    if (row := rows.special.get(token)) is None or not can_judge(rows):
        return set()
    reach = _JUNK_DISTANCE * _length(row, _mean_and_spread(rows.ordinary)[1])
    return {other for other, theirs in written.items() if other != token and dist(row, theirs) <= reach}


def _mean_and_spread(ordinary: Sequence[Vector]) -> tuple[Vector, float]:
    mean = [sum(column) / len(ordinary) for column in zip(*ordinary, strict=True)]
    return mean, _median(dist(each, mean) for each in ordinary)


def _median(values: Iterable[float]) -> float:
    """Importing `statistics` would add 1% to every check."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def _length(row: Vector, spread: float) -> float:
    """Where all rows share a large offset, they are all near each other by their own length."""
    return min(hypot(*row), 2 * spread)


def can_judge(rows: TokenRows) -> bool:
    """Not if the table is tiny, constant, or holds what is not a number."""
    ordinary = rows.ordinary
    are_numbers = all(isfinite(hypot(*row)) for row in (*ordinary, *rows.special.values()))
    return are_numbers and len(set(map(tuple, ordinary))) >= _LEAST_ORDINARY_ROWS
