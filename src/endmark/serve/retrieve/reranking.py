"""Scores documents against a query: from token ids where possible, and otherwise with the engine's rerank route."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from endmark.backends.client import Json
from endmark.backends.engine import Engine, RerankRoute
from endmark.backends.errors import EngineError, RequestError
from endmark.serve.escaping import ZERO_WIDTH_SPACE
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.layouts import PLACEHOLDER, Layout, RerankJob, query_prompt
from endmark.serve.retrieve.requests import Rerank
from endmark.serve.retrieve.truncation import TokenBudget
from endmark.serve.retrieve.vectors import pooled
from endmark.serve.retrieve.weights.layers import Array, Layer, log_odds, sigmoid

_ANSWER_BIAS = 100
# The query is repeated for each document, so a small body can be a huge job.
_MAX_REPEATED_CHARACTERS = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Reranker(ABC):
    inputs: InputEncoder
    activation: Layer
    """Turns the logit into the model's own score."""

    @property
    def engine(self) -> Engine:
        return self.inputs.served.engine

    async def reply(self, request: Rerank, budget: TokenBudget) -> Any:
        documents = request.items
        scores, tokens = await self.score(request, documents, budget)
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

    async def cohere_reply(self, request: Rerank, budget: TokenBudget) -> Json:
        reply: Json = await self.reply(request.model_copy(update={"documents": request.items, "texts": None}), budget)
        meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": reply["usage"]["total_tokens"]}}
        return reply | {"id": secrets.token_hex(16), "meta": meta}

    async def score(self, request: Rerank, documents: list[str], budget: TokenBudget) -> tuple[list[float], int]:
        """Returns the scores, and the total number of input tokens."""
        scores, tokens = await self._scores(await self._job(request, documents, budget), request.raw_scores)
        return [float(row[0]) for row in scores], tokens

    async def _job(self, request: Rerank, documents: list[str], budget: TokenBudget) -> RerankJob:
        if request.instruction is not None and not self.takes_instruction:
            message = "instruction needs a reranker whose prompt has one, and an engine that accepts token ids"
            raise RequestError(message, "instruction")
        clip_text, most = self.inputs.clip_text, request.max_tokens_per_doc
        query = await clip_text(request.query, budget, "query")
        instruction = request.instruction and await clip_text(request.instruction, budget, "instruction")
        if (size := (len(query) + len(instruction or "")) * len(documents)) > _MAX_REPEATED_CHARACTERS:
            limit = f"over the limit of {_MAX_REPEATED_CHARACTERS}"
            raise RequestError(f"the query, once for each document, makes {size} characters, {limit}", "query", 413)
        each = TokenBudget(min(most, budget.tokens), refused_above=None, truncates_left=False) if most else budget
        documents = [await clip_text(text, each, "document", index) for index, text in enumerate(documents)]
        return RerankJob(query=query, documents=documents, instruction=instruction, budget=budget, per_document=most)

    def _scaled(self, logits: Array, raw: bool | None) -> Array:
        # In float32 the sigmoid is 1 for every logit over 17, which would lose the order of the best documents.
        return self.activation(logits) if raw is None else logits if raw else sigmoid(logits.astype(np.float64))

    @property
    def takes_instruction(self) -> bool:
        return False

    @abstractmethod
    async def _scores(self, job: RerankJob, raw: bool | None) -> tuple[Array, int]:
        """Returns a column of scores, and the number of input tokens. `raw` is the request's `raw_scores`."""


@dataclass(frozen=True, kw_only=True)
class TokenIdReranker(Reranker):
    """Builds each input as token ids, according to a layout."""

    layout: Layout

    @property
    def takes_instruction(self) -> bool:
        return self.layout.takes_instruction

    async def _scores(self, job: RerankJob, raw: bool | None) -> tuple[Array, int]:
        inputs = await self.layout.ids(self.inputs, job)
        if [] in inputs:
            raise RequestError(f"the query and document {inputs.index([])} are both empty", "documents")
        return self._scaled(await self._logits(inputs), raw), sum(map(len, inputs))

    @abstractmethod
    async def _logits(self, inputs: list[list[int]]) -> Array: ...


@dataclass(frozen=True, kw_only=True)
class LocalHeadReranker(TokenIdReranker):
    """Gets the pooled vector from the engine, and applies the classification head with numpy."""

    pooling: str
    head: Sequence[Layer]

    async def _logits(self, inputs: list[list[int]]) -> Array:
        vectors = await pooled(self.engine, inputs, self.pooling)
        for layer in self.head:
            vectors = layer(vectors)
        return vectors


@dataclass(frozen=True, kw_only=True)
class YesNoReranker(TokenIdReranker):
    """Lets a causal model choose between two tokens, yes and no. The logit is the log odds of yes."""

    answers: Sequence[int]

    async def _logits(self, inputs: list[list[int]]) -> Array:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._probabilities(ids)) for ids in inputs]
        except* EngineError as failures:
            raise failures.exceptions[0] from None
        probabilities = np.array([task.result() for task in tasks])
        return log_odds(probabilities[:, :1], probabilities[:, 1:])

    async def _probabilities(self, ids: list[int]) -> list[float]:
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
        probabilities = {entry["id"]: entry["prob"] for entry in reply["completion_probabilities"][0]["top_probs"]}
        return [probabilities.get(token, 0.0) for token in self.answers]


@dataclass(frozen=True, kw_only=True)
class EngineRouteReranker(Reranker):
    """Uses the engine's own rerank route, which accepts only text and builds the model's input itself."""

    route: RerankRoute

    async def _scores(self, job: RerankJob, raw: bool | None) -> tuple[Array, int]:
        engine = self.engine
        fields = {"model": engine.info.model} | ({} if raw is None else engine.raw_score_fields)
        scores, tokens = np.zeros((len(job.documents), 1), dtype=np.float32), 0
        for query, group in (await self._by_query(job)).items():
            body = {"query": query, "documents": list(group.values()), "top_n": len(group)}
            async with engine.slot:
                reply = await engine.client.call("/v1/rerank", fields | body)
            indexes = list(group)
            for result in reply["results"]:
                scores[indexes[result["index"]]] = result["relevance_score"]
            tokens += reply["usage"]["total_tokens"]
        logits = log_odds(scores, 1 - scores) if self.route.output == "probability" else scores
        return self._scaled(logits, raw), tokens

    async def _by_query(self, job: RerankJob) -> dict[str, dict[int, str]]:
        """Groups the documents by query text, because truncating a pair can shorten the query differently for each."""
        served, own_prompt = self.inputs.served, query_prompt(self.inputs)
        if prompt := served.contract.prompt:
            added = len(await self.inputs.encoder.prompt(PLACEHOLDER.sub(" ", prompt)))
        else:
            added = len(served.contract.pair or "AB") - 2
        groups: dict[str, dict[int, str]] = {}
        for index, (query, document, is_truncated) in enumerate(await job.pairs(self.inputs, own_prompt, added)):
            texts = (
                [await self.engine.detokenize(ids) for ids in (query, document)]
                if is_truncated
                else [own_prompt + job.query, job.documents[index]]
            )
            if self.route.parses_special_tokens and not served.policy.parse_special:
                texts = [served.special_tokens.escape_text(text, ZERO_WIDTH_SPACE) for text in texts]
            groups.setdefault(texts[0], {})[index] = texts[1]
        return groups
