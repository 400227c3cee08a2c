"""What an embedder or reranker needs of whatever runs it: vectors for token ids, and scores for token ids.

An `Engine` is a backend that is reached over HTTP, and that also generates.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.backends.retrieval import AnswerTokens, Array, Layer, ModelInput, RerankHead
from endmark.contract.values import AppliedContract


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine has loaded, and how it was observed to behave when we connected to it."""

    name: str
    """The name to display, such as `llama.cpp b9222`."""
    model: str
    context: int
    """The context size of one request, in tokens."""
    applied: AppliedContract
    profile: str
    """The engine profile that behaves most like it."""
    slots: int | None = None
    batch_tokens: int | None = None
    """The most tokens that it computes at once, if that is less than a whole context for each slot."""
    max_choices: int = 1
    """The largest `n` that the engine accepts in one request."""
    pools: bool = True
    """False if it returns one vector for each token."""
    can_skip_normalization: bool = True
    """False if it normalizes every vector, whatever the request says."""
    props: Json = field(default_factory=dict)
    model_entry: Json = field(default_factory=dict)
    """The fields of its `/v1/models` entry that our own `/v1/models` repeats."""


class Backend(ABC):
    scores_answer_tokens: ClassVar[bool] = False
    """Whether `scores` accepts `AnswerTokens`."""
    info: EngineInfo

    @abstractmethod
    async def vectors(self, inputs: Sequence[ModelInput], pooling: str) -> Array:
        """Returns one pooled vector for each input, not normalized if `info.can_skip_normalization`."""

    async def scores(self, inputs: Sequence[ModelInput], head: RerankHead | AnswerTokens) -> Array:
        """Returns a column with the logit of each input."""
        assert isinstance(head, RerankHead)
        vectors = await self.vectors(inputs, head.pooling)
        for layer in head.layers:
            vectors = layer(vectors)
        return vectors

    @abstractmethod
    async def tokenize(self, texts: Sequence[str], parse_special: bool) -> list[list[int]]: ...

    @abstractmethod
    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    async def token_pieces(self, tokens: Sequence[int]) -> list[Json]:
        """Returns each id with its text, as `/tokenize` does for `with_pieces`."""
        raise RequestError("with_pieces is not supported by this engine", "with_pieces")

    @abstractmethod
    async def is_healthy(self) -> bool: ...

    @property
    def is_upstream(self) -> bool:
        """Whether someone else started it, so that endmark did not choose its settings."""
        return False

    @property
    def takes_media(self) -> bool:
        return any(self.info.props.get("modalities", {}).values())

    def max_input_tokens(self, is_causal: bool) -> int:
        return self.info.context

    def layers_left_to_apply(self, layers: list[Layer]) -> list[Layer]:
        """Of the source's layers after pooling that the GGUF lacks, returns those that the backend does not apply."""
        return layers
