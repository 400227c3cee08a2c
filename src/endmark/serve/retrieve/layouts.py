"""The ways in which a reranker's query and document become one input: a pair, a prompt, or a chat template."""

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

from endmark.backends.errors import RequestError
from endmark.backends.retrieval import ModelInput
from endmark.errors import SourceError
from endmark.formats.hf.input_template import InputShape, MessageTemplate, RenderedTemplate
from endmark.models.retrievers import RERANK_INSTRUCTION
from endmark.serve.retrieve.inputs import InputEncoder, Pair
from endmark.serve.retrieve.truncation import TokenBudget

ROLES = ("query", "document")
PLACEHOLDER = re.compile(r"\{query\}|\{document\}")


@dataclass(frozen=True, kw_only=True)
class RerankJob:
    """The texts of a rerank request, already clipped to about the length that can affect the result."""

    query: str
    documents: list[str]
    instruction: str | None
    budget: TokenBudget
    per_document: int | None
    """The maximum number of tokens to keep of each document."""

    async def pairs(self, inputs: InputEncoder, prompt: str, added: int) -> list[Pair]:
        return await inputs.pairs((prompt, self.query), self.documents, self.budget, added, self.per_document)

    async def document(self, inputs: InputEncoder, index: int) -> str:
        """Returns a document's text, truncated to `per_document` tokens."""
        text = self.documents[index]
        if self.per_document and len(ids := await inputs.tokenize(text, parse_special=False)) > self.per_document:
            return await inputs.served.backend.detokenize(ids[: self.per_document])
        return text


def query_prompt(inputs: InputEncoder) -> str:
    return inputs.source.prompts.default_text if inputs.source and not inputs.served.contract.prompt else ""


class Layout(ABC):
    @property
    def takes_instruction(self) -> bool:
        return False

    @abstractmethod
    async def encode(self, inputs: InputEncoder, job: RerankJob) -> list[ModelInput]:
        """Returns the complete input for each document."""


@dataclass(frozen=True)
class PairLayout(Layout):
    """A cross-encoder's pair, such as `[CLS] query [SEP] document [SEP]`."""

    has_segment_ids: bool = False
    """Whether the document, and all that follows it, has the segment id 1."""

    async def encode(self, inputs: InputEncoder, job: RerankJob) -> list[ModelInput]:
        layout = inputs.served.contract.pair or ("A", "B")
        joined = []
        for query, document, _ in await job.pairs(inputs, query_prompt(inputs), len(layout) - 2):
            parts = [query if item == "A" else document if item == "B" else [int(item)] for item in layout]
            second_segment = sum(map(len, parts[: layout.index("B")])) if self.has_segment_ids else None
            joined.append(ModelInput([token for part in parts for token in part], second_segment=second_segment))
        return joined


@dataclass(frozen=True)
class PromptLayout(Layout):
    """A prompt that asks a causal model whether the document is relevant."""

    prompt: str

    @property
    def takes_instruction(self) -> bool:
        return RERANK_INSTRUCTION.search(self.prompt) is not None

    async def encode(self, inputs: InputEncoder, job: RerankJob) -> list[ModelInput]:
        return [ModelInput(await self._one(inputs, job, index)) for index in range(len(job.documents))]

    async def _one(self, inputs: InputEncoder, job: RerankJob, index: int) -> list[int]:
        encoder, budget = inputs.encoder, job.budget
        query, document = (
            encoder.escape_untrusted(job.query),
            encoder.escape_untrusted(await job.document(inputs, index)),
        )
        instruction = job.instruction and encoder.escape_untrusted(job.instruction)
        head, tail = around_the_document(self.prompt, query, document, instruction)
        ids = await encoder.prompt(head + document + tail)
        if len(ids) <= budget.tokens:
            return ids
        start, end = await encoder.prompt(head), await encoder.prompt(tail)
        if not budget.refuses(len(ids)) and len(start) + len(end) >= budget.tokens:
            raise RequestError(
                f"the query and the prompt use up all {budget.tokens} tokens, leaving none for a document", "query"
            )
        return budget.fit(ids, ids[: len(start)], end, "documents", index)


def around_the_document(prompt: str, query: str, document: str, instruction: str | None) -> tuple[str, str]:
    """Fills in a reranker's prompt, and returns the text before and after its last `{document}`."""
    values = {"{query}": query, "{document}": document}

    def field(match: re.Match[str]) -> str:
        value = values.get(match[0], instruction)
        return match[0].replace("{instruction}", "") if value is None else value

    # Substitute in one pass, so that a query that contains "{document}" stays as it is.
    places = re.compile(f"{PLACEHOLDER.pattern}|{RERANK_INSTRUCTION.pattern}")
    head, _, tail = prompt.rpartition("{document}")
    return places.sub(field, head), places.sub(field, tail)


@dataclass(frozen=True)
class ChatTemplateLayout(Layout):
    """The source's chat template. A request's instruction replaces the default prompt as the system message."""

    usual: RenderedTemplate
    instructed: RenderedTemplate | None

    @classmethod
    def of(cls, template: MessageTemplate, prompt: str) -> "ChatTemplateLayout":
        instructed = None
        with suppress(SourceError):  # The template has no place for a system message.
            (instructed,) = template.frames([InputShape(("system", *ROLES))]).values()
        (usual,) = template.frames([InputShape(ROLES, prompt)]).values()
        return cls(usual, instructed)

    @property
    def takes_instruction(self) -> bool:
        return self.instructed is not None

    async def encode(self, inputs: InputEncoder, job: RerankJob) -> list[ModelInput]:
        frame = self.instructed if self.instructed and job.instruction else self.usual
        joined = []
        for index in range(len(job.documents)):
            texts = {"system": job.instruction or "", "query": job.query, "document": await job.document(inputs, index)}
            joined.append(ModelInput(await inputs.framed(frame, texts, job.budget, "documents", index)))
        return joined
