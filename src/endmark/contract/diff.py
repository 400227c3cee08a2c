"""How an engine treats two models differently. It runs `compare` in both directions, with each model as the need."""

from collections.abc import Mapping
from typing import NamedTuple

from endmark.contract.aspects import ASPECTS, Difference, chat_start
from endmark.contract.compare import compare
from endmark.contract.hyperparameters import spelled
from endmark.contract.values import NOT_APPLICABLE, AppliedContract, NeededContract, NeededStops, SplitTokens, Unknown
from endmark.contract.vocabulary import Vocabulary
from endmark.text import counted, excerpt


class AspectChange(NamedTuple):
    aspect: str
    a: str
    """What holds for the first model, as the rest of a sentence: "stops on <|im_end|> (2)"."""
    b: str

    @property
    def field(self) -> str:
        """As `diff` reports it."""
        renamed = {aspect.name: aspect.diff_field for aspect in ASPECTS}
        return renamed.get(self.aspect) or self.aspect.partition(".")[0]


class Behaviour(NamedTuple):
    """What one engine does with one model."""

    as_need: NeededContract
    """The same, as a need that the other model must meet. Harmless further stop tokens are left out."""
    applied: AppliedContract
    phrases: Mapping[str, str]
    """For each aspect, what the engine does, in words."""
    chat_prefix_fault: str | None = None
    is_reference: bool = False
    """Whether it says what both should do, as a source does. What the other has besides is then harmless."""

    @classmethod
    def of(cls, needed: NeededContract, applied: AppliedContract, vocabulary: Vocabulary) -> "Behaviour":
        comparison, knows_stops = compare(needed, applied), applied.known_or_assumed("stop") is not None
        harmful = {
            token: needed.stops.why_harmful(token) for token in comparison.tokens("stop", "mid-turn", "text", "tag")
        }
        split = frozenset(comparison.tokens("special_tokens", "split"))
        stop_ids = tuple(token for token in applied.stop if token in needed.stop or token in harmful)
        # These aspects have another type of value on the needed side.
        as_needed = {
            "stop": NeededStops(stop_ids, needed.stops.alternatives, harmful.get) if knows_stops else applied["stop"],
            "special_tokens": tuple(token for token in needed.turn_tokens if token not in split),
            "prefix.chat": NOT_APPLICABLE,
        }
        # Without the faults that the model has by itself, so that it equals itself.
        as_applied = {
            "stop": applied.stops._replace(by_chance=frozenset()) if knows_stops else applied["stop"],
            "special_tokens": SplitTokens(split.__contains__),
        }
        early = ", ".join(text for difference in comparison.of("stop.strings") for text in difference.applied)
        phrases = _phrases(needed, applied, vocabulary) | {
            "special_tokens": f"has {vocabulary.describe_all(sorted(split))} split into several tokens",
            "stop.strings": f"stops before its answer, at {excerpt(early)}" if early else "reaches its answer",
        }
        fault = next((difference.how for difference in comparison.of("prefix.chat")), None)
        as_need = NeededContract({**applied.values, **as_needed}, kind=needed.kind)
        return cls(as_need, applied.updated(as_applied), phrases, fault)

    def without_tokenizer(self) -> "Behaviour":
        """The tokenizer holds the whole vocabulary, which is too much to keep for many models."""
        nothing = {"tokenizer": NOT_APPLICABLE}
        return self._replace(as_need=self.as_need.updated(nothing), applied=self.applied.updated(nothing))


def _phrases(needed: NeededContract, applied: AppliedContract, vocabulary: Vocabulary) -> dict[str, str]:
    describe, get = vocabulary.describe_all, applied.get
    return {
        **{
            aspect.name: f"has {get(aspect.name)} for {aspect.label}"
            for aspect in ASPECTS
            if isinstance(get(aspect.name), int | float | str)
        },
        **{
            f"hyperparameters.{name}": f"has {excerpt(spelled(value), 120)} as its {name}"
            for name, value in applied.hyperparameters.items()
        },
        "stop": f"stops on {describe(applied.stop)}" if applied.stop else "has no stop token",
        "eos": "has no EOS" if applied.eos is None else f"has the EOS {vocabulary.describe(applied.eos)}",
        "prefix": f"gets {describe(applied.prefix)} before an input",
        "prefix.chat": f"starts a chat prompt with {describe(chat_start(needed, applied))}",
        "suffix": f"gets {describe(applied.suffix)} after an input",
        "pair": f"joins query and document as {vocabulary.describe_pair(applied.pair)}",
        "pooling": f"uses {applied.pooling or 'no'} pooling",
        "pooling.refuses_chat": "is refused for chat, as it has a pooling key"
        if get("pooling.refuses_chat")
        else "can chat",
        "pooling.dense": f"has {counted(applied.dense_layers, 'dense layer')} after pooling",
        "pooling.attention": f"uses {'bidirectional' if get('pooling.attention') else 'causal'} attention",
        "rerank.prompt": f'has the reranking prompt "{excerpt(applied.prompt)}"'
        if applied.prompt
        else "has no reranking prompt",
        "rerank.head": f"has a classifier head of {get('rerank.head')}",
        "rerank.answers": f"scores by {describe(applied.answers or ())}, in that order",
        "rerank.segment_ids": f"gets {'' if get('rerank.segment_ids') else 'no '}segment ids",
        "infill": f"has {describe(get('infill', {}).values())} for fill-in-the-middle",
    }


def changes_between(a: Behaviour, b: Behaviour) -> list[AspectChange]:
    seen = [(found, found.needed, found.applied) for found in _unmet(a, b)]
    seen += [(found, found.applied, found.needed) for found in _unmet(b, a)]
    changes: dict[str, AspectChange] = {}
    for found, *values in seen:
        phrases = (_phrase(side, found, value) for side, value in zip((a, b), values, strict=True))
        changes.setdefault(found.aspect, AspectChange(found.aspect, *phrases))
    # These two depend on each model's own chat template, so each model is measured against its own need.
    for aspect, differs in ("prefix.chat", a.chat_prefix_fault != b.chat_prefix_fault), ("stop.strings", True):
        if differs and a.phrases[aspect] != b.phrases[aspect]:
            changes[aspect] = AspectChange(aspect, a.phrases[aspect], b.phrases[aspect])
    for consequence, cause in ("prefix.chat", "prefix"), ("stop.strings", "stop"), ("pooling.refuses_chat", "pooling"):
        if cause in changes:
            changes.pop(consequence, None)
    return sorted(changes.values(), key=lambda change: change.aspect != "stop")  # What most users look for is first.


def _phrase(side: Behaviour, found: Difference, value: object) -> str:
    if found.aspect == "template":
        return (
            f"renders {value} for the chat {found.chat}"
            if found.chat
            else f"has {'a' if value == 'present' else 'no'} chat template"
        )
    return side.phrases.get(found.aspect, str(value))


def _unmet(one: Behaviour, other: Behaviour) -> list[Difference]:
    need = one.as_need
    if other.is_reference and not one.is_reference:
        harmful = need.stops._replace(ids=tuple(filter(need.stops.why_harmful, need.stop)))
        need = need.updated({"stop": harmful, **dict.fromkeys(("template", "infill", "rerank.head"), NOT_APPLICABLE)})
    # A mere assumption about an engine is no difference. The known parts of a tokenizer have names of their own.
    unknown = {
        name for side in (one, other) for name, value in side.applied.values.items() if isinstance(value, Unknown)
    }
    return [found for found in compare(need, other.applied).differences if found.aspect not in unknown]
