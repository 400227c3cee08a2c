"""Scores documents against a query: from token ids where possible, and otherwise with the engine's rerank route."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from endmark.backends.client import Json
from endmark.backends.engine import RerankRoute
from endmark.backends.errors import RequestError
from endmark.backends.retrieval import AnswerTokens, Array, Layer, RerankHead, log_odds
from endmark.serve.escaping import ZERO_WIDTH_SPACE
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.layouts import PLACEHOLDER, Layout, RerankJob, query_prompt
from endmark.serve.retrieve.requests import Rerank
from endmark.serve.retrieve.truncation import TokenBudget
from endmark.serve.retrieve.weights.layers import sigmoid

# The query is repeated for each document, so a small body can be a huge job.
_MAX_REPEATED_CHARACTERS = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Reranker(ABC):
    inputs: InputEncoder
    activation: Layer
    """Turns the logit into the model's own score."""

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
        documents = [await clip_text(text, each, "documents", index) for index, text in enumerate(documents)]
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
    head: RerankHead | AnswerTokens

    @property
    def takes_instruction(self) -> bool:
        return self.layout.takes_instruction

    async def _scores(self, job: RerankJob, raw: bool | None) -> tuple[Array, int]:
        inputs = await self.layout.encode(self.inputs, job)
        lengths = [len(each.ids) for each in inputs]
        if 0 in lengths:
            raise RequestError(f"the query and document {lengths.index(0)} are both empty", "documents")
        return self._scaled(await self.inputs.served.backend.scores(inputs, self.head), raw), sum(lengths)


@dataclass(frozen=True, kw_only=True)
class EngineRouteReranker(Reranker):
    """Uses the engine's own rerank route, which accepts only text and builds the model's input itself."""

    route: RerankRoute

    async def _scores(self, job: RerankJob, raw: bool | None) -> tuple[Array, int]:
        engine = self.inputs.served.engine
        scores, tokens = np.zeros((len(job.documents), 1), dtype=np.float32), 0
        for query, group in (await self._by_query(job)).items():
            scores[list(group)], count = await engine.own_scores(query, list(group.values()), raw=raw is not None)
            tokens += count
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
                [await served.backend.detokenize(ids) for ids in (query, document)]
                if is_truncated
                else [own_prompt + job.query, job.documents[index]]
            )
            if self.route.parses_special_tokens and not served.policy.parse_special:
                texts = [served.special_tokens.escape_text(text, ZERO_WIDTH_SPACE) for text in texts]
            groups.setdefault(texts[0], {})[index] = texts[1]
        return groups
