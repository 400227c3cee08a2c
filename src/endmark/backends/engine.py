"""A running engine. All else asks it what it can do, and never which one it is."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from endmark.backends.client import Client, Json
from endmark.backends.settings import Launch
from endmark.checks.model import ResolvedModel
from endmark.contract.values import AppliedContract

Biases = list[tuple[int | str, float | bool]]


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What an engine holds, and what it was seen to do."""

    name: str
    """For people, such as `llama.cpp b9222`."""
    model: str
    context: int
    """Per request."""
    applied: AppliedContract
    profile: str
    """The engine profile that behaves most like it."""
    slots: int | None = None
    answers_at_once: int = 1
    """The greatest `n` that llama-server takes."""
    pools: bool = True
    """False where it gives a vector for each token."""
    keeps_lengths: bool = True
    """False where it normalizes a vector whatever it is asked."""
    props: Json = field(default_factory=dict)
    listed: Json = field(default_factory=dict)
    """What `/v1/models` says of the model, and is worth passing on."""


@dataclass(frozen=True, kw_only=True)
class Controls:
    """How a passed-through answer is to start and end, in no engine's spelling."""

    biases: Biases
    """The bans among them."""
    bans_ends: bool
    stop_ids: frozenset[int]
    stop_strings: list[str]
    min_tokens: int = 0
    stops_on_special_text: bool = False
    adds_prefix: bool = False


class Slots:
    """Held while a request computes. Requests wait here, where a hang-up costs the engine nothing."""

    def __init__(self, count: int | None = None) -> None:
        self._free = asyncio.Semaphore(count or sys.maxsize)
        self.waiting = 0

    async def __aenter__(self) -> None:
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1

    async def __aexit__(self, *_: object) -> None:
        self._free.release()


class Engine(ABC):
    has_native_routes: ClassVar[bool] = False
    """llama-server's own, on which generation by ids is built."""
    takes_stop_controls: ClassVar[bool] = False
    """Whether it honours `min_tokens` and stop ids itself, and bans under a grammar too."""
    reads_source: ClassVar[bool] = False
    """Whether its tokenizer, pooling and head come from the source's files, and not from the GGUF's keys."""
    raw_vector_fields: ClassVar[Json] = {}
    """What asks it not to normalize."""
    running_usage_fields: ClassVar[Json] = {}
    """What asks it to tell the prompt's length from the start of a stream."""
    raw_score_fields: ClassVar[Json] = {}
    """What asks it for a reranker's logit."""
    survey: Survey

    def __init__(self, client: Client, launch: Launch | None = None) -> None:
        """`launch` is None for an upstream."""
        self.client = client
        self.launch = launch
        self.slot = Slots()

    @abstractmethod
    async def surveyed(self, resolved: ResolvedModel, listed: Json) -> Survey:
        """`listed` is its entry in `/v1/models`."""

    @abstractmethod
    async def tokenize(
        self, texts: Sequence[str], parse_special: bool, add_special: bool = False
    ) -> list[list[int]]: ...

    @abstractmethod
    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    async def chat_text(self, body: Json) -> str:
        """The prompt that its chat route makes of a request."""

    @abstractmethod
    async def chat_ids(self, body: Json) -> list[int]:
        """The same, as the model gets it."""

    @abstractmethod
    def control_fields(self, controls: Controls) -> Json: ...

    def respelled(self, fields: Json) -> Json:
        """A request's sampling fields, with those that it knows under another name."""
        return fields

    def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        return self.client.events(path, body)

    async def whole(self, path: str, body: Json, tidied: Callable[[Json], Json]) -> Json:
        """`tidied` gets the reply, or each chunk where the reply is put together from a stream."""
        return tidied(await self.client.call(path, body))

    @property
    def takes_media(self) -> bool:
        return any(self.survey.props.get("modalities", {}).values())

    async def wrapping(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that it puts before and after a text."""
        (plain,), (wrapped,) = [await self.tokenize(["a"], True, add_special) for add_special in (False, True)]
        start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(plain)] == plain), 0)
        return tuple(wrapped[:start]), tuple(wrapped[start + len(plain) :])
