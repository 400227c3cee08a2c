"""How an engine treats two models differently. What it does with each is taken as the need of the other."""

from collections.abc import Mapping
from typing import NamedTuple

from endmark.contract.aspects import ASPECTS, Difference, chat_start
from endmark.contract.compare import compare
from endmark.contract.values import NOT_APPLICABLE, AppliedContract, NeededContract, NeededStops, SplitTokens
from endmark.contract.vocabulary import Vocabulary
from endmark.text import counted, excerpt


class AspectChange(NamedTuple):
    aspect: str
    a: str
    """The first model's value, in words."""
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
    words: Mapping[str, str]
    """Each aspect's value, for people."""
    chat_prefix_fault: str | None = None
    is_reference: bool = False
    """Whether it says what both should do, as a source does. What the other has besides is then harmless."""

    @classmethod
    def of(cls, needed: NeededContract, applied: AppliedContract, vocabulary: Vocabulary) -> "Behaviour":
        comparison = compare(needed, applied)
        harmful = {d.tokens[0]: d.how for d in comparison.of("stop", "mid-turn", "text", "tag")}
        split = frozenset(comparison.tokens("special_tokens", "split"))
        stops = NeededStops(
            tuple(token for token in applied.stop if token in needed.stop or token in harmful),
            needed.stops.alternatives,
            harmful.get,  # type: ignore[arg-type]
            needed.stops.before_answer,
        )
        own_form = {
            "stop": stops if applied.known_or_assumed("stop") else applied["stop"],
            "special_tokens": tuple(token for token in needed.turn_tokens if token not in split),
            "prefix.chat": NOT_APPLICABLE,
        }
        as_need = NeededContract({**applied.values, **own_form}, kind=needed.kind)
        # Without stop strings, so that two models with the same ones are equal. They are compared in `words`.
        certain = applied.stops._replace(by_chance=frozenset(), strings=())
        other_form = {
            "stop": certain if applied.known_or_assumed("stop") else applied["stop"],
            "special_tokens": SplitTokens(split.__contains__),
        }
        early = [text for difference in comparison.of("stop.strings") for text in difference.applied]
        words = _in_words(needed, applied, vocabulary) | {
            "special_tokens": f"one that splits {vocabulary.describe_all(sorted(split))} in the chat template",
            "stop.strings": f"one with {excerpt(', '.join(early)) or 'no stop string'} before the answer",
        }
        fault = next((difference.how for difference in comparison.of("prefix.chat")), None)
        return cls(as_need, applied.updated(other_form), words, fault)

    def without_tokenizer(self) -> "Behaviour":
        """The tokenizer holds the whole vocabulary, which is too much to keep for many models."""
        nothing = {"tokenizer": NOT_APPLICABLE}
        return self._replace(as_need=self.as_need.updated(nothing), applied=self.applied.updated(nothing))


def _in_words(needed: NeededContract, applied: AppliedContract, vocabulary: Vocabulary) -> dict[str, str]:
    describe, head = vocabulary.describe_all, applied.get("rerank.head")
    return {
        **{name: describe(getattr(applied, name)) for name in ("prefix", "suffix", "stop")},
        "prefix.chat": f"{describe(chat_start(needed, applied))} in a chat prompt",
        "eos": "none" if applied.eos is None else vocabulary.describe(applied.eos),
        "pair": vocabulary.describe_pair(applied.pair),
        "pooling": applied.pooling or "none",
        "pooling.refuses_chat": "set, so chat is refused" if applied.get("pooling.refuses_chat") else "not set",
        "pooling.dense": f"followed by {counted(applied.dense_layers, 'dense layer')}",
        "pooling.attention": f"over {'bidirectional' if applied.get('pooling.attention') else 'causal'} attention",
        "rerank.prompt": f'"{excerpt(applied.prompt)}"' if applied.prompt else "none",
        "rerank.head": f"a classifier head of {counted(head.layers if head else 0, 'layer')}",
        "rerank.answers": f"a classifier head for {describe(applied.answers or ())}",
        "infill": f"one with {describe(applied.get('infill', {}).values())} for fill-in-the-middle",
    }


def changes_between(a: Behaviour, b: Behaviour) -> list[AspectChange]:
    # Where a model has no words of its own for an aspect, the difference brings them.
    seen = [(found, found.needed, found.applied) for found in _unmet(a, b)]
    seen += [(found, found.applied, found.needed) for found in _unmet(b, a)]
    changes: dict[str, AspectChange] = {}
    for found, *values in seen:
        place = f" for the chat {found.chat}" if found.chat else ""
        words = (side.words.get(found.aspect, f"{value}{place}") for side, value in zip((a, b), values, strict=True))
        changes.setdefault(found.aspect, AspectChange(found.aspect, *words))
    # These two depend on each model's own chat template, so each model is measured against its own need.
    differs = {
        "prefix.chat": a.chat_prefix_fault != b.chat_prefix_fault and "prefix" not in changes,
        "stop.strings": "stop" not in changes,
    }
    for aspect in filter(differs.get, differs):
        if a.words[aspect] != b.words[aspect]:
            changes[aspect] = AspectChange(aspect, a.words[aspect], b.words[aspect])
    return sorted(changes.values(), key=lambda change: change.aspect != "stop")  # What most users look for is first.


def _unmet(one: Behaviour, other: Behaviour) -> tuple[Difference, ...]:
    need = one.as_need
    if other.is_reference and not one.is_reference:
        harmful = need.stops._replace(ids=tuple(filter(need.stops.why_harmful, need.stop)))
        need = need.updated({"stop": harmful, "template": NOT_APPLICABLE, "infill": NOT_APPLICABLE})
    return compare(need, other.applied).differences
