"""A few rows of the table from which a model chooses its next token. They show whether a token was ever trained."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Vector: TypeAlias = Sequence[float]

_MAX_TOKENS = 8
_NEAREST_ADDED_TOKENS = 24
_LAST_ROWS = 4
# Ordinary rows are read in runs, since each run is one request to the hub.
_RUNS, _RUN_LENGTH = 8, 8


class TokenRows(NamedTuple):
    table: str
    """Where they were read, for messages."""
    size: int
    """The number of rows in the whole table."""
    special: Mapping[int, Vector]
    """The rows of the tokens in question, and of those that are likely never to have been trained."""
    ordinary: Sequence[Vector]


def sample_rows(
    table: str, size: int, read: Callable[[list[int]], Iterable[Vector]], tokens: Iterable[int], added: Collection[int]
) -> TokenRows:
    """An untrained row is like its neighbours among the `added` tokens, or like the padding at the table's end."""
    wanted = [token for token in dict.fromkeys(tokens) if 0 <= token < size][:_MAX_TOKENS]
    nearest = sorted(added, key=lambda token: min((abs(token - each) for each in wanted), default=0))
    special = {*wanted, *nearest[:_NEAREST_ADDED_TOKENS], *range(max(0, size - _LAST_ROWS), size)}
    starts = (size * (2 * run + 1) // (2 * _RUNS) for run in range(_RUNS))
    ordinary = {row for start in starts for row in range(start, start + _RUN_LENGTH) if row not in added} - special
    ids = sorted(row for row in special | ordinary if row < size)
    rows = dict(zip(ids, read(ids), strict=True))
    return TokenRows(
        table, size, {row: rows[row] for row in ids if row in special}, [rows[row] for row in ids if row in ordinary]
    )
