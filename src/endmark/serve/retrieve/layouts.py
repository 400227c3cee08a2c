"""The ways in which a query and a document become one input."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

from endmark.errors import SourceError
from endmark.formats.hf.messages import Frame, MessageTemplate, Shape
from endmark.serve.errors import Refusal
from endmark.serve.retrieve.inputs import Inputs, Pair
from endmark.serve.retrieve.prompts import INSTRUCTION, around_the_document
from endmark.serve.retrieve.truncation import Room

ROLES = ("query", "document")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A request's texts, none of them much longer than can matter."""

    query: str
    documents: list[str]
    instruction: str | None
    room: Room
    per_document: int | None
    """The most tokens that are kept of each document."""

    async def pairs(self, inputs: Inputs, prompt: str, added: int) -> list[Pair]:
        return await inputs.pairs((prompt, self.query), self.documents, self.room, added, self.per_document)

    async def document(self, inputs: Inputs, index: int) -> str:
        """For a layout that takes text."""
        text = self.documents[index]
        if self.per_document and len(ids := await inputs.tokenize(text, parse_special=False)) > self.per_document:
            return await inputs.served.engine.detokenize(ids[: self.per_document])
        return text


def query_prompt(inputs: Inputs) -> str:
    return inputs.source.prompts.default_text if inputs.source and not inputs.served.contract.prompt else ""


class Layout(ABC):
    @property
    def takes_instruction(self) -> bool:
        return False

    @abstractmethod
    async def ids(self, inputs: Inputs, job: Job) -> list[list[int]]:
        """The whole input for each document."""


@dataclass(frozen=True)
class AsPair(Layout):
    """The contract's tokens around and between the two."""

    second_segment: int = 0
    """What is added to the ids after the first separator: the vocabulary's size in a doubled copy, or 0."""

    async def ids(self, inputs: Inputs, job: Job) -> list[list[int]]:
        layout = inputs.served.contract.pair or ("A", "B")
        shifts = [self.second_segment if place >= layout.index("B") else 0 for place in range(len(layout))]
        joined = []
        for query, document, _ in await job.pairs(inputs, query_prompt(inputs), len(layout) - 2):
            parts = [query if item == "A" else document if item == "B" else [int(item)] for item in layout]
            joined.append([token + shift for part, shift in zip(parts, shifts, strict=True) for token in part])
        return joined


@dataclass(frozen=True)
class InPrompt(Layout):
    """The contract's question to a causal model."""

    prompt: str

    @property
    def takes_instruction(self) -> bool:
        return INSTRUCTION.search(self.prompt) is not None

    async def ids(self, inputs: Inputs, job: Job) -> list[list[int]]:
        return [await self._one(inputs, job, index) for index in range(len(job.documents))]

    async def _one(self, inputs: Inputs, job: Job, index: int) -> list[int]:
        encoder, room = inputs.encoder, job.room
        query, document = encoder.guarded(job.query), encoder.guarded(await job.document(inputs, index))
        instruction = job.instruction and encoder.guarded(job.instruction)
        head, tail = around_the_document(self.prompt, query, document, instruction)
        ids = await encoder.prompt(head + document + tail)
        if len(ids) <= room.tokens:
            return ids
        start, end = await encoder.prompt(head), await encoder.prompt(tail)
        if not room.refuses(len(ids)) and len(start) + len(end) >= room.tokens:
            raise Refusal(f"the query and the prompt leave no room for a document in {room.tokens} tokens", "query")
        return room.fitted(ids, ids[: len(start)], end, "document", index)


@dataclass(frozen=True)
class InTemplate(Layout):
    """The source's chat template. An instruction takes the place of its prompt, as the system message."""

    usual: Frame
    instructed: Frame | None

    @classmethod
    def of(cls, template: MessageTemplate, prompt: str) -> "InTemplate":
        instructed = None
        with suppress(SourceError):  # The template has no place for a system message.
            (instructed,) = template.frames([Shape(("system", *ROLES))]).values()
        (usual,) = template.frames([Shape(ROLES, prompt)]).values()
        return cls(usual, instructed)

    @property
    def takes_instruction(self) -> bool:
        return self.instructed is not None

    async def ids(self, inputs: Inputs, job: Job) -> list[list[int]]:
        frame = self.instructed if self.instructed and job.instruction else self.usual
        joined = []
        for index in range(len(job.documents)):
            texts = {"system": job.instruction or "", "query": job.query, "document": await job.document(inputs, index)}
            joined.append(await inputs.framed(frame, texts, job.room, "document", index))
        return joined
