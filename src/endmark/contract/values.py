"""The token contract: what a model needs, or what an engine will really do.

Either one is a table with a value for each aspect in `aspects.py`. A value is `Known`, `Unknown` or `NOT_APPLICABLE`,
and an aspect that nobody has stated is unknown.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast

from endmark.contract.hyperparameters import Hyperparameters
from endmark.contract.template import Template
from endmark.contract.tokenizer import Tokenizer
from endmark.text import counted

Kind: TypeAlias = Literal["chat", "base", "embedding", "reranker"]
Ids: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int | Literal["A", "B"], ...]
Position: TypeAlias = Literal["prefix", "suffix"]
HarmfulStop: TypeAlias = Literal["mid-turn", "text", "tag"]
"""Why a token must not stop generation: it follows the reasoning, is ordinary text, or is an HTML tag like `</s>`."""

GENERATORS: tuple[Kind, ...] = ("chat", "base")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """The special tokens around an input, the stop tokens, and how vectors are pooled."""

    prefix: tuple[int, ...] = ()
    """The ids that are added before an input, such as BOS or CLS."""
    suffix: tuple[int, ...] = ()
    """The ids that are added after an input, such as EOS or SEP."""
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


class Known(NamedTuple):
    value: Any
    evidence: tuple[Evidence, ...] = ()


class Unknown(NamedTuple):
    """It never compares equal, so a report always lists the aspect as skipped."""

    reason: str
    check: str = ""
    """The name of the skipped check in a report. By default it is the engine's name."""
    assumed: Known | None = None
    """A best guess, or the part that is known. A departure from it is a difference, but agreement proves nothing."""


class NotApplicable(Enum):
    NOT_APPLICABLE = auto()


NOT_APPLICABLE = NotApplicable.NOT_APPLICABLE
"""The model has no such need, or the engine has no such feature."""
AspectValue: TypeAlias = Known | Unknown | NotApplicable
_NOT_STATED = Unknown("endmark's profile of the engine does not cover that")


class NeededStops(NamedTuple):
    """The needed value of `stop`."""

    ids: Ids = ()
    alternatives: Mapping[int, frozenset[int]] = {}
    """For a stop token, the tokens that always come with it. Stopping on any one of them is enough."""
    why_harmful: Callable[[int], HarmfulStop | None] = lambda _: None
    """Any further stop token for which this gives no reason is harmless."""
    before_answer: tuple[str, ...] = ()
    """The markup that the model writes before its answer. No stop string may occur in it."""


class AppliedStops(NamedTuple):
    """The applied value of `stop`."""

    ids: Ids = ()
    by_chance: frozenset[int] = frozenset()
    """Those of `ids` that may or may not stop generation, as when hash order decides."""
    by_name: frozenset[int] = frozenset()
    """Those that the engine recognises by their text, whatever the keys say."""
    by_key: Mapping[str, int] = {}
    """Those that a GGUF key names."""
    by_string: frozenset[int] = frozenset()
    """Those that stop only because a stop string spells them."""
    strings: tuple[str, ...] = ()
    suppressed: frozenset[int] = frozenset()
    """Tokens that the engine never lets the model choose."""
    reads_only_eos_key: bool = False
    """Whether, of the keys that the converter writes, the engine reads only `eos_token_id`."""
    are_of_base_model: bool = False
    """Whether the engine takes them from an adapter's base model, so that no file of the adapter changes them."""

    @property
    def certain(self) -> frozenset[int]:
        return frozenset(self.ids) - self.by_chance


class ChatOpening(NamedTuple):
    """The needed value of `prefix.chat`."""

    tokens: Ids = ()
    """The special tokens that the chat template writes first."""
    forbids_prefix: bool = False
    """Whether the source says for certain that no BOS goes before a plain text, even if the template writes one."""


class ChatPrefix(NamedTuple):
    """The applied value of `prefix.chat`: the engine takes `strips` off a rendered chat, and then prepends `adds`."""

    adds: Ids = ()
    strips: Ids = ()


class SplitTokens(NamedTuple):
    """The applied value of `special_tokens`: those that the engine splits into several tokens."""

    by_type: Callable[[int], bool] = lambda _: False
    """Whether it splits a token because of the token's type."""
    always: Ids = ()


class HeadLayers(NamedTuple):
    """The value of `rerank.head`: the linear layers that give a reranker's score."""

    layers: int
    """As a need, it is the least number."""
    activation: str | None = None
    """The function between two layers, if it is known."""

    def __str__(self) -> str:
        return counted(self.layers, "layer") + (
            f" with {self.activation}" if self.activation and self.layers > 1 else ""
        )


class Origin(Enum):
    """Which files an engine takes its values from."""

    GGUF = auto()
    CONVERTED_GGUF = auto()
    """The GGUF that llama.cpp's converter would make of a Hugging Face folder."""
    HF_FILES = auto()


@dataclass(frozen=True)
class _AspectTable:
    values: Mapping[str, object] = field(default_factory=dict)
    """By the aspect's name. A bare value counts as known."""

    def __getitem__(self, aspect: str) -> AspectValue:
        value = self.values.get(aspect, _NOT_STATED)
        return value if isinstance(value, Known | Unknown | NotApplicable) else Known(value)

    def updated(self, values: Mapping[str, object]) -> Self:
        return replace(self, values={**self.values, **values})

    def known_or_assumed(self, aspect: str) -> Known | None:
        value = self[aspect]
        return value if isinstance(value, Known) else value.assumed if isinstance(value, Unknown) else None

    def get(self, aspect: str, default: Any = None) -> Any:
        known = self.known_or_assumed(aspect)
        return default if known is None else known.value

    def evidence(self, aspect: str) -> tuple[Evidence, ...]:
        known = self.known_or_assumed(aspect)
        return known.evidence if known else ()

    # The usual aspects with their types. Each is empty where nothing is known or assumed.

    @property
    def prefix(self) -> Ids:
        return cast(Ids, self.get("prefix", ()))

    @property
    def suffix(self) -> Ids:
        return cast(Ids, self.get("suffix", ()))

    @property
    def pair(self) -> Pair | None:
        return cast(Pair | None, self.get("pair"))

    @property
    def stop(self) -> Ids:
        return cast(Ids, self.get("stop", AppliedStops()).ids)

    @property
    def eos(self) -> int | None:
        return cast(int | None, self.get("eos"))

    @property
    def pooling(self) -> str | None:
        return cast(str | None, self.get("pooling"))

    @property
    def dense_layers(self) -> int:
        return cast(int, self.get("pooling.dense", 0))

    @property
    def prompt(self) -> str | None:
        return cast(str | None, self.get("rerank.prompt"))

    @property
    def answers(self) -> tuple[int, int] | None:
        return cast(tuple[int, int] | None, self.get("rerank.answers"))

    @property
    def template(self) -> Template | None:
        return cast(Template | None, self.get("template"))

    @property
    def tokenizer(self) -> Tokenizer | None:
        return cast(Tokenizer | None, self.get("tokenizer"))

    @property
    def hyperparameters(self) -> Hyperparameters:
        return cast(Hyperparameters, self.get("hyperparameters", {}))

    def public(self) -> Contract:
        return Contract(**{name: getattr(self, name) for name in Contract.__dataclass_fields__})


@dataclass(frozen=True, kw_only=True)
class NeededContract(_AspectTable):
    """What a model needs."""

    kind: Kind

    @property
    def stops(self) -> NeededStops:
        return cast(NeededStops, self.get("stop", NeededStops()))

    @property
    def chat_opening(self) -> ChatOpening | None:
        return cast(ChatOpening | None, self.get("prefix.chat"))

    @property
    def turn_tokens(self) -> Ids:
        """The chat template's role headers and end-of-turn tokens, each of which must stay one token."""
        return cast(Ids, self.get("special_tokens", ()))


@dataclass(frozen=True, kw_only=True)
class AppliedContract(_AspectTable):
    """What an engine does with a model."""

    engine: str = ""
    origin: Origin = Origin.GGUF

    @property
    def stops(self) -> AppliedStops:
        return cast(AppliedStops, self.get("stop", AppliedStops()))

    @property
    def chat_prefix(self) -> ChatPrefix:
        return cast(ChatPrefix, self.get("prefix.chat", ChatPrefix()))

    @property
    def leaves_chats_to_template(self) -> bool:
        """Whether it adds BOS and EOS only to plain texts, as Hugging Face's tokenizers do."""
        return self["prefix.chat"] is NOT_APPLICABLE

    @property
    def split_tokens(self) -> SplitTokens:
        return cast(SplitTokens, self.get("special_tokens", SplitTokens()))


class Edit(NamedTuple):
    """A repair, in no file's terms. The writer for a GGUF, a folder or a Modelfile turns it into patches."""

    aspect: str
    value: Any = None
    """What the aspect must become, or the tokens to add or remove."""
    action: Literal["set", "add", "remove"] = "set"


def named_ids(contract: Contract) -> set[int]:
    parts = (contract.prefix, contract.suffix, contract.pair, contract.stop, [contract.eos], contract.answers)
    return {item for part in parts for item in part or () if isinstance(item, int)}


def contract_document(contract: Contract) -> dict[str, Any]:
    """The contract as JSON output has it."""
    values = {name: getattr(contract, name) for name in ("prefix", "suffix", "pair", "stop", "eos", "pooling")}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def with_prefix(ids: list[int], prefix: tuple[int, ...]) -> list[int]:
    """Adds the prefix (usually BOS) unless the ids already start with it."""
    return ids if tuple(ids[: len(prefix)]) == prefix else [*prefix, *ids]
