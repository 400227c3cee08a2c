"""Computes embeddings with the model's special tokens and pooling, and the source's layers after the pooling."""

import base64
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from endmark.backends.errors import RequestError
from endmark.backends.retrieval import Array, Layer, ModelInput
from endmark.formats.hf.input_template import InputShape, MessageTemplate, RenderedTemplate
from endmark.models.retrievers import TaskPrompts, is_named_like_openai
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.requests import Embedding
from endmark.serve.retrieve.task_prompts import PromptSelector
from endmark.serve.retrieve.tokens import joined_parts
from endmark.serve.retrieve.truncation import TokenBudget
from endmark.serve.retrieve.weights.layers import normalized
from endmark.text import excerpt

_INT16_RANGE = 32760
_SEND_TEXT = "send text instead, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"


@dataclass(frozen=True, kw_only=True)
class Embedder:
    inputs: InputEncoder
    layers: Sequence[Layer]
    normalizes: bool
    family: TaskPrompts | None = None
    template: MessageTemplate | None = None

    @cached_property
    def prompt_selector(self) -> PromptSelector:
        source = self.inputs.source
        return PromptSelector.of(self.inputs.served.policy, source.prompts if source else None, self.family)

    @cached_property
    def frames(self) -> dict[InputShape, RenderedTemplate]:
        """The rendered chat template for every prompt and task, if the source wraps its inputs in one."""
        if not (self.template and self.inputs.source):
            return {}
        tasks = (None, *self.prompt_selector.by_task)
        return self.template.frames(
            [InputShape(("user",), text, task) for text in self.prompt_selector.texts for task in tasks]
        )

    async def reply(self, request: Embedding, budget: TokenBudget, dialect: Literal["openai", "native", "tei"]) -> Any:
        vectors, tokens = await self.embed(request, budget)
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

    async def embed(self, request: Embedding, budget: TokenBudget) -> tuple[Array, int]:
        """Returns the vectors, and the total number of input tokens."""
        served = self.inputs.served
        if request.norm == -1 and not served.backend.info.can_skip_normalization:
            message = "vectors that are not normalized need a newer upstream, or one with --pooling none"
            raise RequestError(message, "normalize" if request.embd_normalize is None else "embd_normalize")
        inputs = await self._encoded(request, budget)
        vectors = await served.backend.vectors(inputs, served.contract.pooling or "")
        for layer in self.layers:
            vectors = layer(vectors)
        if (request.dimensions or 0) > vectors.shape[1]:
            raise RequestError(f"dimensions is more than the model's {vectors.shape[1]}", "dimensions")
        if request.dimensions is None and (source := self.inputs.source) and source.dimensions:
            # sentence-transformers applies truncate_dim after its Normalize module.
            vectors = (normalized(vectors) if self.normalizes else vectors)[:, : source.dimensions]
            usual = -1
        else:
            vectors, usual = vectors[:, : request.dimensions], 2 if self.normalizes else -1
        norm = usual if request.norm is None else request.norm
        if norm >= 0:
            vectors = normalized(vectors, norm) if norm else normalized(vectors, np.inf) * _INT16_RANGE
        return vectors, sum(len(each.ids) for each in inputs)

    async def _encoded(self, request: Embedding, budget: TokenBudget) -> list[ModelInput]:
        items, prompt = request.items, self.prompt_selector.chosen(request)
        inputs, unpooled = {}, {}
        texts: dict[int, tuple[str, str]] = {}
        for index, item in enumerate(items):
            if isinstance(item, str):
                own_prompt, text = self.prompt_selector.once(prompt, item)
                texts[index] = own_prompt, await self.inputs.clip_text(text, budget, "input", index)
            else:
                inputs[index] = await self._given_ids(request, item, budget, index)
        async for index, ids in (
            self._framed(texts, budget, request.task) if self.frames else self._plain(texts, budget)
        ):
            if not ids:
                raise RequestError(f"input {index} is empty", "input")
            inputs[index] = ids
        contract = self.inputs.served.contract
        # sentence-transformers pools all of a chat, its system message too.
        if prompt and not contract.get("pooling.prompt", True) and not self.frames:
            (ids,) = [ids async for ids in self.inputs.encode([(prompt, "")])]
            unpooled = dict.fromkeys(texts, len(contract.prefix) + len(ids))
        return [ModelInput(inputs[index], unpooled.get(index, 0)) for index in range(len(items))]

    async def _plain(
        self, texts: dict[int, tuple[str, str]], budget: TokenBudget
    ) -> AsyncIterator[tuple[int, list[int]]]:
        served = self.inputs.served
        prefix, suffix = served.contract.prefix, served.contract.suffix
        # Clients append the EOS text by hand as a workaround for files that do not add it. Avoid doubling it.
        ending = "".join(map(served.vocabulary.text, suffix))
        indexes = iter(texts)
        async for ids in self.inputs.encode((prompt, text.removesuffix(ending)) for prompt, text in texts.values()):
            index = next(indexes)
            yield index, budget.fit([*prefix, *ids, *suffix], prefix, suffix, "input", index)

    async def _framed(
        self, texts: dict[int, tuple[str, str]], budget: TokenBudget, task: str | None
    ) -> AsyncIterator[tuple[int, list[int]]]:
        for index, (prompt, text) in texts.items():
            frame = self.frames[InputShape(("user",), prompt, task)]
            yield index, await self.inputs.framed(frame, {"user": text}, budget, "input", index)

    async def _given_ids(
        self, request: Embedding, parts: list[int | str], budget: TokenBudget, index: int
    ) -> list[int]:
        """Token ids are used unchanged. As in llama-server, a list that starts with text gets BOS and EOS added."""
        ids = [part for part in parts if isinstance(part, int)]
        if ids and request.model and is_named_like_openai(request.model):
            cause = f"ids for {excerpt(request.model)} are tiktoken's, and mean other text to this model"
            raise RequestError(f"{cause}; {_SEND_TEXT}", "input")
        if (token := self.inputs.outside(ids)) is not None:
            raise RequestError(f"input has the id {token}, which is outside the vocabulary; {_SEND_TEXT}", "input")
        if request.prompt_name or request.input_type:
            raise RequestError(
                "prompt_name and input_type cannot be combined with token ids, which are used unchanged", "input"
            )
        contract = self.inputs.served.contract
        prefix, suffix = list(contract.prefix), list(contract.suffix)
        if len(ids) < len(parts):
            ids = await joined_parts(self.inputs, parts, self.inputs.served.policy.parse_special, "input")
            ids = [*prefix, *ids, *suffix] if isinstance(parts[0], str) else ids
        elif budget.refused_above:  # The source's length limit is for text. Ids are truncated only on request.
            budget = replace(budget, tokens=self.inputs.limit, refused_above=self.inputs.limit)
        start = prefix if ids[: len(prefix)] == prefix else []
        end = suffix if ids[len(ids) - len(suffix) :] == suffix else []
        return budget.fit(ids, start, end, "input", index)
