"""The token contract: what a model needs, or what an engine will really do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

from endmark.contract.template import Template
from endmark.contract.tokenizer import Tokenizer

Kind: TypeAlias = Literal["chat", "base", "embedding", "reranker"]
Pair: TypeAlias = tuple[int | Literal["A", "B"], ...]
End: TypeAlias = Literal["prefix", "suffix"]
NoEnd: TypeAlias = Literal["mid-turn", "text", "tag"]
"""Why generation must go on: the token parts reasoning from answer, is ordinary text, or is a tag such as `</s>`."""

GENERATORS: tuple[Kind, ...] = ("chat", "base")
# The fields that matter to each kind of model.
FIELDS: Mapping[Kind, tuple[str, ...]] = {
    **dict.fromkeys(GENERATORS, ("prefix", "suffix", "stop", "eos")),
    "embedding": ("prefix", "suffix", "pooling"),
    "reranker": ("pair", "prompt", "pooling"),
}


@dataclass(frozen=True, kw_only=True)
class Contract:
    """Token ids around an input and at the end of an answer, and how vectors are pooled."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pair: Pair | None = None
    """The layout of two inputs, with "A" and "B" where their tokens go."""
    stop: tuple[int, ...] = ()
    """Every id that ends generation, in ascending order."""
    eos: int | None = None
    """The primary member of `stop`."""
    pooling: str | None = None
    """`mean`, `cls`, `last` or `rank`; or a source's own mode, such as `max` or `cls+mean`."""
    prompt: str | None = None
    """A yes/no reranker's prompt, with `{query}` and `{document}` in it."""
    answers: tuple[int, int] | None = None
    """The ids with which such a reranker says yes and no."""
    template: Template | None = field(default=None, compare=False, repr=False)
    """What the chat template renders for the probe chats."""
    tokenizer: Tokenizer | None = field(default=None, repr=False, compare=False)
    """How text becomes ids, as far as that is known. Only `compare` can tell whether two differ."""


@dataclass(frozen=True)
class Evidence:
    """One statement behind a value of the contract."""

    file: str
    """`GGUF`, a source's file name, `chat template`, `known family`, `engine default` or `--set`."""
    key: str
    said: str

    def __str__(self) -> str:
        return f"{self.file}: {self.key} {self.said}"


@dataclass(frozen=True, kw_only=True)
class NeededContract(Contract):
    """What a model needs, with the leeway that it gives an engine."""

    kind: Kind
    evidence: Mapping[str, tuple[Evidence, ...]] = field(default_factory=dict)
    """By the name of the field, and `kind`."""
    alternatives: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """For a stop, the tokens that always come with it. Stopping on one of them is enough."""
    why_no_end: Callable[[int], NoEnd | None] = lambda _: None
    """Any further stop for which this gives no reason is harmless."""
    opening: tuple[int, ...] | None = None
    """The tokens that the chat template writes first. None without a template that renders."""
    rules_out_prefix: bool = False
    """Whether a source says beyond doubt that nothing goes before a text, even if the template writes it."""
    markers: tuple[int, ...] = ()
    """The template's turn markers, which must each stay one token."""
    before_answer: tuple[str, ...] = ()
    """The stretches of markup that the model itself writes before its answer."""
    is_bidirectional: bool = False
    pools_prompt: bool = True
    dense_layers: int = 0


@dataclass(frozen=True, kw_only=True)
class AppliedContract(Contract):
    """What an engine does with a model."""

    unknown: Mapping[str, str] = field(default_factory=dict)
    """The fields of which nothing can be said, each with the reason."""
    by_chance: frozenset[int] = frozenset()
    """Those of `stop` that may or may not end generation."""
    stop_strings: tuple[str, ...] = ()
    chat_adds: tuple[int, ...] = ()
    """What it puts before a rendered chat, once it has taken `chat_strips` off the start."""
    chat_strips: tuple[int, ...] = ()
    splits: Callable[[int], bool] = lambda _: False
    """Whether a token's text in a prompt falls into pieces."""
    lost_markers: tuple[int, ...] = ()
    """Special tokens that it splits whatever their type."""
    is_bidirectional: bool | None = None
    refuses_chat: bool = False
    """Whether it takes the model for an embedder, whatever the pooling."""
    dense_layers: int | None = None

    @property
    def sure_stops(self) -> frozenset[int]:
        return frozenset(self.stop) - self.by_chance


def plain(contract: Contract) -> Contract:
    """Only what the public type has."""
    return Contract(**{part.name: getattr(contract, part.name) for part in fields(Contract)})


def named_ids(contract: Contract) -> set[int]:
    parts = (contract.prefix, contract.suffix, contract.pair, contract.stop, [contract.eos], contract.answers)
    return {item for part in parts for item in part or () if isinstance(item, int)}


def contract_document(contract: Contract) -> dict[str, Any]:
    """The contract as JSON output has it."""
    values = {name: getattr(contract, name) for name in ("prefix", "suffix", "pair", "stop", "eos", "pooling")}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
