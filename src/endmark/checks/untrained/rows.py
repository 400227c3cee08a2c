"""Tells an untrained row of the output table from a trained one. docs/measurements.md has the calibration."""

from collections.abc import Collection
from math import dist, hypot, isfinite
from statistics import fmean, median
from typing import NamedTuple

from endmark.formats.token_rows import TokenRows

# Rows that training never chose move together, and stay this near, as a share of their length.
_COPY_DISTANCE = 0.03
# `resize_token_embeddings` puts a new row at the mean. This is its distance from that, as a share of an ordinary row's.
_MEAN_DISTANCE = 0.22
_ZERO_LENGTH = 0.001
_LEAST_ORDINARY_ROWS = 32
MAX_NOISE = 0.015
"""Above this error in a quantized row, two copies can no longer be recognised."""


class UntrainedToken(NamedTuple):
    token: int
    twins: tuple[int, ...] = ()
    """The tokens whose rows are near copies of its own. The model cannot choose between them."""
    sign: str = ""
    """What else shows it, as the rest of a sentence about its row."""


def find_untrained(rows: TokenRows, token: int, stops: Collection[int]) -> UntrainedToken | None:
    """A copy of a stop token's row does no harm, since either token ends the answer."""
    row, ordinary = rows.special.get(token), rows.ordinary
    if token >= rows.size:
        return UntrainedToken(token, sign="is absent")
    if row is None or not can_judge(rows):
        return None
    if hypot(*row) <= _ZERO_LENGTH * median(hypot(*each) for each in ordinary):
        return UntrainedToken(token, sign="is zero")
    mean = list(map(fmean, zip(*ordinary, strict=True)))
    spread = median(dist(each, mean) for each in ordinary)
    # Where all rows share a large offset, its length says little.
    reach = _COPY_DISTANCE * min(hypot(*row), 2 * spread)
    near = [other for other, theirs in rows.special.items() if other != token and dist(row, theirs) <= reach]
    if twins := tuple(other for other in near if other not in stops):
        return UntrainedToken(token, twins)
    if dist(row, mean) <= _MEAN_DISTANCE * spread:
        return UntrainedToken(token, sign="is the mean of the other rows, where resize_token_embeddings put it")
    return None


def can_judge(rows: TokenRows) -> bool:
    """Not if the table is tiny, constant, quantized too coarsely, or holds what is not a number."""
    ordinary = rows.ordinary
    are_numbers = all(isfinite(hypot(*row)) for row in (*ordinary, *rows.special.values()))
    return are_numbers and len(set(map(tuple, ordinary))) >= _LEAST_ORDINARY_ROWS and rows.noise <= MAX_NOISE
