"""Embeddings with the contract's prefix, suffix and pooling, and the source's further layers."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from endmark.runtime.engine import Engine
from endmark.serve.errors import Refusal
from endmark.serve.inputs import Inputs, check_batch, too_long
from endmark.serve.requests import Embedding
from endmark.serve.vectors import pooled_by_engine, pooled_here
from endmark.source.modules import Prompts
from endmark.text import excerpt, listed
from endmark.weights.arrays import Array
from endmark.weights.layers import Layer, normalized

# The names under which sentence-transformers looks for each kind of prompt.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_INT16_RANGE = 32760


@dataclass(frozen=True, kw_only=True)
class Embedder:
    engine: Engine
    inputs: Inputs
    own_pooling: tuple[str, ...]
    """The modes, where the engine gives a vector for each token."""
    pools_prompt: bool
    layers: Sequence[Layer]
    normalizes: bool
    prompts: Prompts

    async def reply(self, request: Embedding, native: bool) -> Any:
        vectors, tokens = await self.embed(request)
        as_text = request.encoding_format == "base64"
        floats = np.ascontiguousarray(vectors, "<f4")
        rows = [base64.b64encode(row.tobytes()).decode() if as_text else row for row in floats]
        if native:
            return [{"index": index, "embedding": [row]} for index, row in enumerate(rows)]
        return {
            "object": "list",
            "model": self.inputs.served.name,
            "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    async def embed(self, request: Embedding) -> tuple[Array, int]:
        """The vectors, and the number of tokens that went into them."""
        inputs, skipped = await self._encoded(request)
        if self.own_pooling:
            vectors = await pooled_here(self.engine, inputs, self.own_pooling, skipped)
        else:
            vectors = await pooled_by_engine(self.engine, inputs)
        for layer in self.layers:
            vectors = layer(vectors)
        if (request.dimensions or 0) > vectors.shape[1]:
            raise Refusal(f"dimensions is more than the model's {vectors.shape[1]}", "dimensions")
        vectors = vectors[:, : request.dimensions]
        # llama-server's numbering: -1 none, 0 to the range of int16, and otherwise the p of a p-norm.
        norm = (2 if self.normalizes else -1) if request.embd_normalize is None else request.embd_normalize
        if norm >= 0:
            vectors = normalized(vectors, norm) if norm else normalized(vectors, np.inf) * _INT16_RANGE
        return vectors, sum(map(len, inputs))

    def _prompt(self, request: Embedding) -> str:
        named = self.prompts.named
        if request.prompt_name is not None:
            if request.prompt_name not in named:
                known = listed(map(excerpt, named)) or "none; they come from --source"
                raise Refusal(
                    f"prompt_name {excerpt(request.prompt_name)} is unknown; the model has {known}", "prompt_name"
                )
            return named[request.prompt_name]
        names = (*_PROMPT_NAMES.get(request.input_type or "", ()), self.prompts.default or "")
        return next((named[name] for name in names if named.get(name)), "")

    async def _encoded(self, request: Embedding) -> tuple[list[list[int]], list[int]]:
        """Each input's ids, and how many at its start are not pooled."""
        given = request.content if request.input is None else request.input
        if given is None or (request.input is not None and request.content is not None):
            raise Refusal("give one of input and content", "input")
        items = cast(list[str | list[int]], [given] if isinstance(given, str) or isinstance(given[0], int) else given)
        check_batch(len(items), "input")
        served, prompt = self.inputs.served, self._prompt(request)
        prefix, suffix = served.contract.prefix, served.contract.suffix
        if (request.prompt_name or request.input_type) and not all(isinstance(item, str) for item in items):
            raise Refusal("prompt_name and input_type cannot be combined with token ids, which pass as given", "input")
        # Appending the suffix by hand is the old workaround for files that lack it.
        ending = "".join(map(served.vocabulary.text, suffix))
        texts = [prompt + item.removesuffix(ending) for item in items if isinstance(item, str)]
        skips = bool(prompt) and not self.pools_prompt
        encoded = await self.inputs.encode([*texts, *[prompt] * skips])
        skip = len(prefix) + len(encoded.pop()) if skips else 0
        room, cuts = self.inputs.room(request.truncate)
        remaining, inputs = iter(encoded), []
        for index, item in enumerate(items):
            is_text = isinstance(item, str)
            ids = (
                [*prefix, *next(remaining), *suffix]
                if isinstance(item, str)
                else self.inputs.encoder.checked(item, "input")
            )
            if not ids:
                raise Refusal(f"input {index} is empty", "input")
            if len(ids) > room and not cuts:
                raise too_long("input", index, len(ids), room)
            kept = suffix if is_text or tuple(ids[len(ids) - len(suffix) :]) == suffix else ()
            inputs.append(ids if len(ids) <= room else [*ids[: room - len(kept)], *kept])
        return inputs, [skip * isinstance(item, str) for item in items]
