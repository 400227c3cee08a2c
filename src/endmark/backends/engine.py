"""The interface to a running engine, llama-server or vLLM, with the routes that both have.

Where engines differ, the backend has a method that does the differing thing, so no caller needs to know which engine it
has. The methods that are not `async` do no I/O, and the request planner calls only those.
"""

import asyncio
import base64
import sys
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from endmark.backends.backend import Backend, EngineInfo
from endmark.backends.client import Client, Json
from endmark.backends.errors import EngineError, RequestError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.pacing import Pacing
from endmark.backends.retrieval import Array, ModelInput, require_finite
from endmark.backends.settings import LaunchConfig
from endmark.checks.findings import Finding
from endmark.checks.model import ResolvedModel
from endmark.models.retrievers import HeadSettings

Biases = list[tuple[int | str, float | bool]]
"""`logit_bias` as pairs of a token id (or text) and a bias. The bias `False` bans the token."""
GenerationPath: TypeAlias = Literal["pass-through", "token-ids"]
"""Whether a request goes to the engine's own OpenAI route, or endmark drives generation from token ids."""
Feature: TypeAlias = Literal["/completion", "/infill", "multimodal_data", "verify"]
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class StopControls:
    """How a passed-through generation must start and stop. Each backend translates this into its own request fields."""

    biases: Biases
    """The request's `logit_bias`, plus a ban for each of `banned_ids`."""
    banned_ids: frozenset[int]
    """The stop tokens that `ignore_eos` bans."""
    stop_ids: frozenset[int]
    stop_strings: list[str]
    special_token_ids: Mapping[str, int]
    """The id of each special token, by its text."""
    contains_special_token: Callable[[str], bool]
    min_tokens: int = 0
    adds_prefix: bool = False
    """Whether the chat template leaves out a BOS that the model needs."""


@dataclass(frozen=True, kw_only=True)
class ChatNeeds:
    """What a chat request needs, from which the backend chooses its path."""

    requires_ids: str | None = None
    """A feature that a plain chat route does not provide, such as `min_tokens`, in words for an error message."""
    prefers_ids: bool = False
    """Whether generating from token ids gives a more exact result, though a chat route would do."""
    requires_chat_route: str | None = None
    """A feature that only the engine's chat route provides, such as tool call parsing."""


@dataclass(frozen=True, kw_only=True)
class RerankRoute:
    """How the engine's own `/v1/rerank` treats one model."""

    output: Literal["logit", "probability", "final score"]
    """What `relevance_score` is. The probability is that of "yes"; a final score needs no further activation."""
    parses_special_tokens: bool
    """Whether special-token text in a query or document becomes that token."""
    fixed_head: HeadSettings | None = None
    """What it computes for a head with a layer norm, if it does not follow the model's own settings."""
    errors: Sequence[Finding] = ()
    """The errors of the model file that make its scores wrong."""


class Slots:
    """A semaphore that a request holds while the engine computes.

    A client that disconnects while it waits here costs the engine nothing.
    """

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


class Engine(Backend):
    unsupported: ClassVar[Mapping[Feature, tuple[str, str | None, int]]] = {}
    """For each feature that the engine lacks: the error's message, its `param` and its HTTP status."""
    raw_vector_fields: ClassVar[Json] = {}
    """The request fields that turn off the normalization of embeddings."""
    running_usage_fields: ClassVar[Json] = {}
    """The request fields that make a stream report the prompt's token count from its first chunk."""
    raw_score_fields: ClassVar[Json] = {}
    """The request fields that make a reranker return its logit."""

    def __init__(self, client: Client, launch: LaunchConfig | None = None) -> None:
        """`launch` is None for an upstream."""
        self.client = client
        self.launch = launch
        self.slot = Slots()
        # The time that an upstream takes includes the network and its other clients, so it does not show its speed.
        self._pacing = Pacing(follows_speed=not self.is_upstream)

    @abstractmethod
    async def inspect(self, resolved: ResolvedModel, model_entry: Json) -> EngineInfo:
        """Observes the engine's behaviour. `model_entry` is the model's entry in `/v1/models`."""

    @abstractmethod
    async def tokenize(
        self, texts: Sequence[str], parse_special: bool, add_special: bool = False
    ) -> list[list[int]]: ...

    async def is_healthy(self) -> bool:
        return await self.client.is_healthy()

    @property
    def is_upstream(self) -> bool:
        return self.launch is None

    async def vectors(self, inputs: Sequence[ModelInput], pooling: str) -> Array:
        return np.concatenate(await self._pacing.in_calls(self.own_vectors, map(self._ids_to_send, inputs), len))

    def _ids_to_send(self, model_input: ModelInput) -> Sequence[int]:
        return model_input.ids

    async def own_vectors(self, inputs: Sequence[Sequence[int] | str]) -> Array:
        """Returns the vectors of the engine's own pooling. A text also gets the engine's own special tokens."""
        body = {"input": inputs, "encoding_format": "base64", "model": self.info.model}
        reply = await self._embed("/v1/embeddings", body)
        entries = sorted(reply["data"], key=lambda entry: entry["index"])
        return require_finite(np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in entries]))

    async def _embed(self, path: str, body: Json) -> Any:
        try:
            async with self.slot:
                return await self.client.call(path, body | self.raw_vector_fields)
        except EngineError as error:
            if "batch size" in str(error):
                raise RequestError(f"{error}; start the upstream with -b and -ub as large as its context") from error
            raise

    async def own_scores(self, query: str, documents: Sequence[str], raw: bool = False) -> tuple[Array, int]:
        """Returns a column of scores from the engine's own rerank route, and the number of input tokens.

        `raw` asks for logits, which not every engine gives; see `rerank_route`.
        """
        replies = await self._pacing.in_calls(
            lambda group: self._rerank(query, group, raw),
            documents,
            lambda document: (len(query) + len(document)) // _CHARACTERS_PER_TOKEN + 1,
        )
        return np.concatenate([scores for scores, _ in replies]), sum(tokens for _, tokens in replies)

    async def _rerank(self, query: str, documents: Sequence[str], raw: bool) -> tuple[Array, int]:
        body = {"model": self.info.model, "query": query, "documents": documents, "top_n": len(documents)}
        async with self.slot:
            reply = await self.client.call("/v1/rerank", body | (self.raw_score_fields if raw else {}))
        scores = np.zeros((len(documents), 1), dtype=np.float32)
        for result in reply["results"]:
            scores[result["index"]] = result["relevance_score"]
        return scores, reply["usage"]["total_tokens"]

    @abstractmethod
    def rerank_route(self, resolved: ResolvedModel) -> RerankRoute: ...

    @abstractmethod
    async def chat_text(self, body: Json) -> str:
        """Returns the prompt that the engine's chat route renders for a request."""

    @abstractmethod
    async def chat_ids(self, body: Json) -> list[int]:
        """Returns the token ids that the model gets for a chat request."""

    def why_unsupported(self, feature: Feature) -> str | None:
        return self.unsupported[feature][0] if feature in self.unsupported else None

    def require_support(self, feature: Feature) -> None:
        if feature in self.unsupported:
            raise RequestError(*self.unsupported[feature])

    @abstractmethod
    def chat_path(self, needs: ChatNeeds) -> GenerationPath:
        """Chooses the path for a chat request. Raises RequestError if no path provides all that it needs."""

    @abstractmethod
    def completion_path(self, fields: Json) -> GenerationPath:
        """Chooses the path for a completion request. Raises RequestError for a field that would be lost."""

    @abstractmethod
    def control_fields(self, controls: StopControls) -> Json:
        """Translates the stop controls into the engine's request fields."""

    def translate_sampling_fields(self, fields: Json) -> Json:
        """Returns a request's sampling fields, adding the engine's own name for any that it names differently."""
        return fields

    def biases_under_grammar(self, biases: Biases, grammar_field: str, bans_stops_by: str | None) -> Biases:
        """Returns the biases to send with a grammar.

        `bans_stops_by` names the request field, if any, that bans a stop token.
        """
        return biases

    def restrict_tools(self, allowed_tools: list[Json], mode: str) -> Json:
        """Returns the request fields to change so that the engine honours a `tool_choice` that names tools."""
        return {}

    def truncates_prompt(self, fields: Json) -> bool:
        """Whether these request fields make the engine truncate a prompt that exceeds the context."""
        return False

    def replacement_tokenizer(self, resolved: ResolvedModel, parse_special: bool) -> HfTokenizer | None:
        """Returns a local tokenizer for an embedder or reranker, if the engine's own is known to be inexact."""
        return None

    def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        return self.client.events(path, body)

    @abstractmethod
    def can_stream_whole_reply(self, body: Json) -> bool:
        """Whether the chunks of a stream add up to all that a chat request asks for."""

    async def complete_reply(self, path: str, body: Json, postprocess: Callable[[Json], Json]) -> Json:
        """Returns a complete reply.

        `postprocess` is applied to it, or to each chunk if it is assembled from a stream.
        """
        return postprocess(await self.client.call(path, body))

    @property
    def is_known_to_refuse_images(self) -> bool:
        return self.info.props.get("modalities", {}).get("vision") is False

    async def added_special_tokens(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the ids, such as BOS and EOS, that the engine adds before and after a text."""
        (plain,), (wrapped,) = [await self.tokenize(["a"], True, add_special) for add_special in (False, True)]
        start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(plain)] == plain), 0)
        return tuple(wrapped[:start]), tuple(wrapped[start + len(plain) :])
