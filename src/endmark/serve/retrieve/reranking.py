"""Scores documents against a query, in whichever way gives the model its contract."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from endmark.backends.client import EngineError, Json
from endmark.backends.engine import Engine
from endmark.serve.errors import Refusal
from endmark.serve.escaping import ZERO_WIDTH_SPACE
from endmark.serve.retrieve.inputs import Inputs
from endmark.serve.retrieve.layouts import Job, Layout, query_prompt
from endmark.serve.retrieve.prompts import FIELD
from endmark.serve.retrieve.requests import Rerank
from endmark.serve.retrieve.truncation import Room
from endmark.serve.retrieve.vectors import pooled
from endmark.serve.retrieve.weights.arrays import Array
from endmark.serve.retrieve.weights.layers import Layer, log_odds, sigmoid

_ANSWER_BIAS = 100
# The query goes in once for each document, so a small body can be a huge job.
_MAX_REPEATED_CHARACTERS = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Reranker(ABC):
    inputs: Inputs
    activation: Layer
    """From the logit to the model's own score."""

    @property
    def engine(self) -> Engine:
        return self.inputs.served.engine

    async def reply(self, request: Rerank, room: Room) -> Any:
        documents = request.items
        scores, tokens = await self.score(request, documents, room)
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        shown = request.return_documents or request.return_text
        if request.texts:
            return [{"index": i, "score": scores[i], **({"text": documents[i]} if shown else {})} for i in order]
        results = [
            {"index": i, "relevance_score": scores[i], **({"document": {"text": documents[i]}} if shown else {})}
            for i in order
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.inputs.served.name, "results": results, "usage": usage}

    async def cohere_reply(self, request: Rerank, room: Room) -> Json:
        reply: Json = await self.reply(request.model_copy(update={"documents": request.items, "texts": None}), room)
        meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": reply["usage"]["total_tokens"]}}
        return reply | {"id": secrets.token_hex(16), "meta": meta}

    async def score(self, request: Rerank, documents: list[str], room: Room) -> tuple[list[float], int]:
        """The scores, and the number of tokens that went into them."""
        scores, tokens = await self._scores(await self._job(request, documents, room), request.raw_scores)
        return [float(row[0]) for row in scores], tokens

    async def _job(self, request: Rerank, documents: list[str], room: Room) -> Job:
        if request.instruction is not None and not self.takes_instruction:
            message = "instruction needs a reranker whose prompt has one, and an engine that takes ids"
            raise Refusal(message, "instruction")
        clipped, most = self.inputs.clipped, request.max_tokens_per_doc
        query = await clipped(request.query, room, "query")
        instruction = request.instruction and await clipped(request.instruction, room, "instruction")
        if (size := (len(query) + len(instruction or "")) * len(documents)) > _MAX_REPEATED_CHARACTERS:
            limit = f"past the limit of {_MAX_REPEATED_CHARACTERS}"
            raise Refusal(f"the query, once for each document, makes {size} characters, {limit}", "query", 413)
        each = Room(min(most, room.tokens), refused_above=None, cuts_start=False) if most else room
        documents = [await clipped(text, each, "document", index) for index, text in enumerate(documents)]
        return Job(query=query, documents=documents, instruction=instruction, room=room, per_document=most)

    def _scaled(self, logits: Array, raw: bool | None) -> Array:
        # In float32 the sigmoid is 1 for every logit over 17, which would lose the order of the best documents.
        return self.activation(logits) if raw is None else logits if raw else sigmoid(logits.astype(np.float64))

    @property
    def takes_instruction(self) -> bool:
        return False

    @abstractmethod
    async def _scores(self, job: Job, raw: bool | None) -> tuple[Array, int]:
        """A column of scores, and the number of tokens. `raw` is the request's `raw_scores`."""


@dataclass(frozen=True, kw_only=True)
class ByIds(Reranker):
    layout: Layout

    @property
    def takes_instruction(self) -> bool:
        return self.layout.takes_instruction

    async def _scores(self, job: Job, raw: bool | None) -> tuple[Array, int]:
        inputs = await self.layout.ids(self.inputs, job)
        if [] in inputs:
            raise Refusal(f"the query and document {inputs.index([])} are both empty", "documents")
        return self._scaled(await self._logits(inputs), raw), sum(map(len, inputs))

    @abstractmethod
    async def _logits(self, inputs: list[list[int]]) -> Array: ...


@dataclass(frozen=True, kw_only=True)
class WithOwnHead(ByIds):
    """Takes the pooled vector, and applies the head here."""

    pooling: str
    head: Sequence[Layer]

    async def _logits(self, inputs: list[list[int]]) -> Array:
        vectors = await pooled(self.engine, inputs, self.pooling)
        for layer in self.head:
            vectors = layer(vectors)
        return vectors


@dataclass(frozen=True, kw_only=True)
class YesNo(ByIds):
    """Lets a causal model answer with one of two tokens, and takes the odds of the first."""

    answers: Sequence[int]

    async def _logits(self, inputs: list[list[int]]) -> Array:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._chances(ids)) for ids in inputs]
        except* EngineError as failures:
            raise failures.exceptions[0] from None
        chances = np.array([task.result() for task in tasks])
        return log_odds(chances[:, :1], chances[:, 1:])

    async def _chances(self, ids: list[int]) -> list[float]:
        body = {
            "prompt": ids,
            "n_predict": 1,
            "logit_bias": [[token, _ANSWER_BIAS] for token in self.answers],
            "samplers": ["temperature"],
            "temperature": 1,
            "n_probs": 2,
            "post_sampling_probs": True,
        }
        async with self.engine.slot:
            reply = await self.engine.client.call("/completion", body)
        chances = {entry["id"]: entry["prob"] for entry in reply["completion_probabilities"][0]["top_probs"]}
        return [chances.get(token, 0.0) for token in self.answers]


@dataclass(frozen=True, kw_only=True)
class ByEngine(Reranker):
    """The engine's own route, which takes only text, where it builds the contract's input by itself."""

    gives_chances: bool = False
    """Whether the engine's head ends in a softmax over yes and no."""

    async def _scores(self, job: Job, raw: bool | None) -> tuple[Array, int]:
        engine = self.engine
        fields = {"model": engine.survey.model} | ({} if raw is None else engine.raw_score_fields)
        scores, tokens = np.zeros((len(job.documents), 1), dtype=np.float32), 0
        for query, group in (await self._by_query(job)).items():
            body = {"query": query, "documents": list(group.values()), "top_n": len(group)}
            async with engine.slot:
                reply = await engine.client.call("/v1/rerank", fields | body)
            indexes = list(group)
            for result in reply["results"]:
                scores[indexes[result["index"]]] = result["relevance_score"]
            tokens += reply["usage"]["total_tokens"]
        return self._scaled(log_odds(scores, 1 - scores) if self.gives_chances else scores, raw), tokens

    async def _by_query(self, job: Job) -> dict[str, dict[int, str]]:
        """The documents by their index, under the query as it was cut for them."""
        served, own_prompt = self.inputs.served, query_prompt(self.inputs)
        if prompt := served.contract.prompt:
            added = len(await self.inputs.encoder.prompt(FIELD.sub(" ", prompt)))
        else:
            added = len(served.contract.pair or "AB") - 2
        groups: dict[str, dict[int, str]] = {}
        for index, (query, document, is_cut) in enumerate(await job.pairs(self.inputs, own_prompt, added)):
            texts = (
                [await self.engine.detokenize(ids) for ids in (query, document)]
                if is_cut
                else [own_prompt + job.query, job.documents[index]]
            )
            if (prompt or self.engine.reads_source) and not served.policy.parse_special:
                texts = [served.markers.broken_up(text, ZERO_WIDTH_SPACE) for text in texts]
            groups.setdefault(texts[0], {})[index] = texts[1]
        return groups
