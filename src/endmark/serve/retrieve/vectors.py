"""Gets vectors for token ids from the engine, and pools them if the engine does not."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError, RequestError
from endmark.serve.retrieve.inputs import in_groups
from endmark.serve.retrieve.weights.layers import Array

# Other clients get their turn between calls.
_TOKENS_PER_CALL = 32768
# Bounds the size of a reply that has a vector for every token.
_VECTORS_PER_CALL = 8192


async def pooled_by_engine(engine: Engine, inputs: Sequence[Sequence[int] | str]) -> Array:
    body = {"input": inputs, "encoding_format": "base64", "model": engine.info.model}
    reply = await _call(engine, "/v1/embeddings", body | engine.raw_vector_fields)
    entries = sorted(reply["data"], key=lambda entry: entry["index"])
    return _finite(np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in entries]))


async def _token_vectors(engine: Engine, inputs: Sequence[Sequence[int]]) -> list[Array]:
    reply = await _call(engine, "/embedding", {"input": inputs, **engine.raw_vector_fields})
    entries = sorted(reply, key=lambda entry: entry["index"])
    return [_finite(np.array(entry["embedding"], dtype=np.float32)) for entry in entries]


async def pooled(engine: Engine, inputs: Sequence[Sequence[int]], pooling: str, skipped: Sequence[int] = ()) -> Array:
    """Returns one vector per input.

    `skipped` gives the number of each input's leading tokens to exclude from pooling.
    """
    if engine.info.pools:
        groups = in_groups(inputs, len, _TOKENS_PER_CALL)
        return np.concatenate([await pooled_by_engine(engine, group) for group in groups])
    skips = iter(skipped)
    vectors: list[Array] = []
    for group in in_groups(inputs, len, _VECTORS_PER_CALL):
        for rows in await _token_vectors(engine, group):
            vectors.append(pool(rows, pooling, skip=min(next(skips, 0), len(rows) - 1)))
    return np.stack(vectors)


def pool(rows: Array, pooling: str, skip: int = 0) -> Array:
    return np.concatenate([_pool(rows, mode, skip) for mode in pooling.split("+")])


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


def _finite(vectors: Array) -> Array:
    if not np.isfinite(vectors).all():
        raise EngineError(502, "the engine gave a vector that is not finite")
    return vectors


async def _call(engine: Engine, path: str, body: Json) -> Any:
    try:
        async with engine.slot:
            return await engine.client.call(path, body)
    except EngineError as error:
        if "batch size" in str(error):
            raise RequestError(f"{error}; start the upstream with -b and -ub as large as its context") from error
        raise
