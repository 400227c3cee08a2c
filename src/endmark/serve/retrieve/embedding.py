"""Embeddings with the contract's prefix, suffix and pooling, and the source's further layers."""

import base64
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from endmark.formats.hf.messages import Frame, MessageTemplate, Shape
from endmark.models.retrievers import TaskPrompts, is_named_like_openai
from endmark.serve.errors import Refusal
from endmark.serve.retrieve.inputs import Inputs
from endmark.serve.retrieve.requests import Embedding
from endmark.serve.retrieve.task_prompts import Prompting
from endmark.serve.retrieve.tokens import joined_parts
from endmark.serve.retrieve.truncation import Room
from endmark.serve.retrieve.vectors import pooled
from endmark.serve.retrieve.weights.arrays import Array
from endmark.serve.retrieve.weights.layers import Layer, normalized
from endmark.text import excerpt

_INT16_RANGE = 32760
_SEND_TEXT = "send text instead, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"


@dataclass(frozen=True, kw_only=True)
class Embedder:
    inputs: Inputs
    layers: Sequence[Layer]
    normalizes: bool
    family: TaskPrompts | None = None
    template: MessageTemplate | None = None

    @cached_property
    def prompting(self) -> Prompting:
        source = self.inputs.source
        return Prompting.of(self.inputs.served.policy, source.prompts if source else None, self.family)

    @cached_property
    def frames(self) -> dict[Shape, Frame]:
        """For every prompt and task, if the source wraps its inputs in a chat template."""
        if not (self.template and self.inputs.source):
            return {}
        tasks = (None, *self.prompting.by_task)
        return self.template.frames([Shape(("user",), text, task) for text in self.prompting.texts for task in tasks])

    async def reply(self, request: Embedding, room: Room, dialect: Literal["openai", "native", "tei"]) -> Any:
        vectors, tokens = await self.embed(request, room)
        as_text = request.encoding_format == "base64"
        floats = np.ascontiguousarray(vectors, "<f4")
        rows = [base64.b64encode(row.tobytes()).decode() if as_text else row for row in floats]
        if dialect == "tei":
            return rows
        if dialect == "native":
            return [{"index": index, "embedding": [row]} for index, row in enumerate(rows)]
        return {
            "object": "list",
            "model": self.inputs.served.name,
            "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    async def embed(self, request: Embedding, room: Room) -> tuple[Array, int]:
        """The vectors, and the number of tokens that went into them."""
        served = self.inputs.served
        if request.norm == -1 and not served.engine.survey.keeps_lengths:
            message = "vectors that are not normalized need a newer upstream, or one with --pooling none"
            raise Refusal(message, "normalize" if request.embd_normalize is None else "embd_normalize")
        inputs, skipped = await self._encoded(request, room)
        vectors = await pooled(served.engine, inputs, served.contract.pooling or "", skipped)
        for layer in self.layers:
            vectors = layer(vectors)
        if (request.dimensions or 0) > vectors.shape[1]:
            raise Refusal(f"dimensions is more than the model's {vectors.shape[1]}", "dimensions")
        if request.dimensions is None and (source := self.inputs.source) and source.dimensions:
            # sentence-transformers cuts after its own Normalize.
            vectors = (normalized(vectors) if self.normalizes else vectors)[:, : source.dimensions]
            usual = -1
        else:
            vectors, usual = vectors[:, : request.dimensions], 2 if self.normalizes else -1
        norm = usual if request.norm is None else request.norm
        if norm >= 0:
            vectors = normalized(vectors, norm) if norm else normalized(vectors, np.inf) * _INT16_RANGE
        return vectors, sum(map(len, inputs))

    async def _encoded(self, request: Embedding, room: Room) -> tuple[list[list[int]], list[int]]:
        """Each input's ids, and how many at its start are not pooled."""
        items, prompt = request.items, self.prompting.chosen(request)
        inputs, skipped = {}, {}
        texts: dict[int, tuple[str, str]] = {}
        for index, item in enumerate(items):
            if isinstance(item, str):
                own_prompt, text = self.prompting.once(prompt, item)
                texts[index] = own_prompt, await self.inputs.clipped(text, room, "input", index)
            else:
                inputs[index] = await self._given_ids(request, item, room, index)
        async for index, ids in self._framed(texts, room, request.task) if self.frames else self._plain(texts, room):
            if not ids:
                raise Refusal(f"input {index} is empty", "input")
            inputs[index] = ids
        contract = self.inputs.served.contract
        # sentence-transformers pools all of a chat, its system message too.
        if prompt and not contract.pools_prompt and not self.frames:
            (ids,) = [ids async for ids in self.inputs.encode([(prompt, "")])]
            skipped = dict.fromkeys(texts, len(contract.prefix) + len(ids))
        order = range(len(items))
        return [inputs[index] for index in order], [skipped.get(index, 0) for index in order]

    async def _plain(self, texts: dict[int, tuple[str, str]], room: Room) -> AsyncIterator[tuple[int, list[int]]]:
        served = self.inputs.served
        prefix, suffix = served.contract.prefix, served.contract.suffix
        # Appending the suffix by hand is the old workaround for files that lack it.
        ending = "".join(map(served.vocabulary.text, suffix))
        indexes = iter(texts)
        async for ids in self.inputs.encode((prompt, text.removesuffix(ending)) for prompt, text in texts.values()):
            index = next(indexes)
            yield index, room.fitted([*prefix, *ids, *suffix], prefix, suffix, "input", index)

    async def _framed(
        self, texts: dict[int, tuple[str, str]], room: Room, task: str | None
    ) -> AsyncIterator[tuple[int, list[int]]]:
        for index, (prompt, text) in texts.items():
            frame = self.frames[Shape(("user",), prompt, task)]
            yield index, await self.inputs.framed(frame, {"user": text}, room, "input", index)

    async def _given_ids(self, request: Embedding, parts: list[int | str], room: Room, index: int) -> list[int]:
        """Ids pass as given. As in llama-server, a list that starts with text gets the prefix and suffix."""
        ids = [part for part in parts if isinstance(part, int)]
        if ids and request.model and is_named_like_openai(request.model):
            cause = f"ids for {excerpt(request.model)} are tiktoken's, and mean other text to this model"
            raise Refusal(f"{cause}; {_SEND_TEXT}", "input")
        if (token := self.inputs.outside(ids)) is not None:
            raise Refusal(f"input has the id {token}, which is outside the vocabulary; {_SEND_TEXT}", "input")
        if request.prompt_name or request.input_type:
            raise Refusal("prompt_name and input_type cannot be combined with token ids, which pass as given", "input")
        contract = self.inputs.served.contract
        prefix, suffix = list(contract.prefix), list(contract.suffix)
        if len(ids) < len(parts):
            ids = await joined_parts(self.inputs, parts, self.inputs.served.policy.parse_special, "input")
            ids = [*prefix, *ids, *suffix] if isinstance(parts[0], str) else ids
        elif room.refused_above:  # The source's length is for text. Ids are truncated only on request.
            room = replace(room, tokens=self.inputs.limit, refused_above=self.inputs.limit)
        start = prefix if ids[: len(prefix)] == prefix else []
        end = suffix if ids[len(ids) - len(suffix) :] == suffix else []
        return room.fitted(ids, start, end, "input", index)
