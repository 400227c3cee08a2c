"""What retrieval gives a backend and gets back: token ids, and vectors or scores. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from endmark.backends.errors import EngineError

Array: TypeAlias = NDArray[np.float32]
Layer: TypeAlias = Callable[[Array], Array]
_T = TypeVar("_T")


class ModelInput(NamedTuple):
    ids: Sequence[int]
    unpooled: int = 0
    """The number of leading tokens, such as a prompt's, to exclude from pooling."""
    second_segment: int | None = None
    """The position from which tokens have the segment id (token type id) 1."""


class RerankHead(NamedTuple):
    """Scores an input by its pooled vector. The layers lead from that vector to the logit."""

    pooling: str
    layers: Sequence[Layer]


class AnswerTokens(NamedTuple):
    """Scores an input by letting a causal model choose between two tokens. The logit is the log odds of yes."""

    yes: int
    no: int


def pool(rows: Array, pooling: str, unpooled: int = 0) -> Array:
    """Turns the vectors of one input's tokens into one. Several modes, joined by `+`, are concatenated."""
    return np.concatenate([_pool(rows, mode, min(unpooled, len(rows) - 1)) for mode in pooling.split("+")])


def _pool(all_rows: Array, mode: str, skip: int) -> Array:
    rows = all_rows[skip:]
    weights = np.arange(skip + 1, len(all_rows) + 1, dtype=np.float32)
    ways = {
        "cls": lambda: rows[0],
        "last": lambda: rows[-1],
        "max": lambda: rows.max(axis=0),
        "mean": lambda: rows.mean(axis=0),
        "mean_sqrt_len_tokens": lambda: rows.sum(axis=0) / np.sqrt(len(rows)),
        "weightedmean": lambda: weights @ rows / weights.sum(),
    }
    return np.asarray(ways[mode](), dtype=np.float32)


def require_finite(vectors: Array) -> Array:
    if not np.isfinite(vectors).all():
        raise EngineError(502, "the engine gave a vector that is not finite")
    return vectors


def log_odds(yes: Array, no: Array) -> Array:
    least = np.finfo(np.float32).tiny
    return np.asarray(np.log(np.maximum(yes, least)) - np.log(np.maximum(no, least)), dtype=np.float32)


def in_groups(items: Iterable[_T], size_of: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """Groups consecutive items until their sizes add up to at least `most`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= most:
            yield group
            group, size = [], 0
    if group:
        yield group
