"""The table of aspects, and for each what counts as a difference and what is tolerated."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from endmark.contract.hyperparameters import differing
from endmark.contract.template import rendering_differences
from endmark.contract.tokenizer import Mismatch, mismatches
from endmark.contract.values import (
    GENERATORS,
    AppliedContract,
    Evidence,
    HarmfulStop,
    HeadLayers,
    Ids,
    Kind,
    NeededContract,
)

DifferenceKind: TypeAlias = Literal["missing", "unwanted", "wrong", "doubled", "split", "lost"] | HarmfulStop


class Difference(NamedTuple):
    aspect: str
    """A name from the table, or a part of one, such as `tokenizer.merges`."""
    how: DifferenceKind
    needed: Any
    applied: Any
    tokens: Ids = ()
    """The ids at fault, where those are not the whole value."""
    evidence: tuple[Evidence, ...] = ()
    """Why the model needs its value."""
    chat: str = ""
    """For the chat template: the probe chat that shows the difference."""
    example: Mismatch | None = None
    """For the tokenizer: a text that shows the difference."""

    @property
    def because(self) -> str:
        return "; ".join(map(str, self.evidence))


def _unequal(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    wanted, actual = needed.get(aspect), applied.get(aspect)
    if wanted != actual:
        how: DifferenceKind = "unwanted" if _is_empty(wanted) else "missing" if _is_empty(actual) else "wrong"
        yield Difference(aspect, how, wanted, actual)


def _is_empty(value: object) -> bool:
    return value is None or value is False or value == ()


class Aspect(NamedTuple):
    name: str
    """The part before any dot also names its module in `checks/`."""
    label: str
    """For messages."""
    kinds: tuple[Kind, ...]
    differences: Callable[[str, NeededContract, AppliedContract], Iterable[Difference]] = _unequal
    diff_field: str = ""
    """The `field` under which `diff` reports it, if that is not the part before the dot."""

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def _tokenizer(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    for found in mismatches(needed.tokenizer, applied.tokenizer):
        wanted, actual = map(found.in_words, (found.needed, found.applied))
        yield Difference(f"{aspect}.{found.part}", "wrong", wanted, actual, found.tokens, example=found)


def _template(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if needed.template and applied.template:
        for chat, wanted, actual in rendering_differences(needed.template, applied.template):
            yield Difference(aspect, "wrong", wanted, actual, chat=chat)
    elif needed.template:
        yield Difference(aspect, "missing", "present", "absent")


def _stop(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    wanted, actual = needed.stops, applied.stops
    if missing := tuple(t for t in wanted.ids if actual.certain.isdisjoint(wanted.alternatives.get(t, {t}))):
        yield Difference(aspect, "missing", wanted.ids, actual.ids, missing)
    for token in actual.ids:
        if token not in wanted.ids and (why := wanted.why_harmful(token)):
            yield Difference(aspect, why, wanted.ids, actual.ids, (token,))
    if early := tuple(text for text in actual.strings if any(text in part for part in wanted.before_answer)):
        yield Difference(f"{aspect}.strings", "mid-turn", (), early)


def _special_tokens(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if split := tuple(filter(applied.split_tokens.by_type, needed.turn_tokens)):
        yield Difference(aspect, "split", needed.turn_tokens, split, split)
    if lost := applied.split_tokens.always:
        yield Difference(aspect, "lost", (), lost, lost)


def _prefix(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    # A BOS that the chat template writes too is harmless, because the engine keeps only one of the two.
    opening = needed.chat_opening
    if needed.prefix or opening is None or opening.forbids_prefix or applied.prefix != opening.tokens[:1]:
        yield from _unequal(aspect, needed, applied)


def chat_start(needed: NeededContract, applied: AppliedContract) -> Ids:
    """The special tokens with which a chat prompt reaches the model."""
    written, (adds, strips) = needed.chat_opening.tokens if needed.chat_opening else (), applied.chat_prefix
    return (*adds, *written[len(strips) if _starts_with(written, strips) else 0 :])


def _chat_prefix(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    assert needed.chat_opening is not None
    wanted, actual, adds = (
        needed.prefix or needed.chat_opening.tokens[:1],
        chat_start(needed, applied),
        applied.chat_prefix.adds,
    )
    if applied.prefix and _starts_with(actual, applied.prefix * 2):
        yield Difference(aspect, "doubled", wanted, actual)
    elif not _starts_with(actual, wanted) or (adds and not wanted):
        yield Difference(aspect, "wrong" if adds else "missing", wanted, actual)


def _starts_with(tokens: Ids, start: Ids) -> bool:
    return tokens[: len(start)] == start


def _missing_if_less(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    """For a count, or for a feature that does no harm where it is not needed."""
    if applied.get(aspect) < needed.get(aspect):
        yield Difference(aspect, "missing", needed.get(aspect), applied.get(aspect))


def _pair(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if not (needed.prompt or applied.prompt):  # A prompt replaces the pair, and is compared by itself.
        yield from _unequal(aspect, needed, applied)


def _head(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    wanted: HeadLayers = needed.get(aspect)
    actual: HeadLayers = applied.get(aspect)
    if actual.layers < wanted.layers:
        yield Difference(aspect, "missing", wanted.layers, actual.layers)
    elif wanted.activation and actual.activation and wanted.activation != actual.activation:
        yield Difference(aspect, "wrong", wanted.activation, actual.activation)


def _infill(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    """The value is the id of each fill-in-the-middle key. The engine may have chosen another token, but not none."""
    if missing := tuple(token for key, token in needed.get(aspect).items() if key not in applied.get(aspect)):
        yield Difference(aspect, "missing", needed.get(aspect), applied.get(aspect), missing)


def _hyperparameters(aspect: str, needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    wanted, actual = needed.hyperparameters, applied.hyperparameters
    return (Difference(f"{aspect}.{name}", "wrong", wanted[name], actual[name]) for name in differing(wanted, actual))


_ALL: tuple[Kind, ...] = get_args(Kind)
_EMBEDDERS: tuple[Kind, ...] = ("embedding",)
_RERANKERS: tuple[Kind, ...] = ("reranker",)

# In the order of repairs: the tokens must be right before the chat template, and that before the stop tokens.
ASPECTS = [
    Aspect("tokenizer", "the tokenizer", _ALL, _tokenizer),
    Aspect("template", "the chat template", GENERATORS, _template),
    Aspect("eos", "the EOS token", GENERATORS),
    Aspect("stop", "the stop tokens", GENERATORS, _stop),
    Aspect("special_tokens", "whether special tokens stay whole", _ALL, _special_tokens, diff_field="tokenizer"),
    Aspect("prefix", "whether BOS is added", (*GENERATORS, *_EMBEDDERS), _prefix),
    Aspect("prefix.chat", "the BOS of a chat prompt", GENERATORS, _chat_prefix),
    Aspect("suffix", "whether EOS is appended", (*GENERATORS, *_EMBEDDERS)),
    Aspect("pair", "the layout of query and document", _RERANKERS, _pair),
    Aspect("rerank.head", "the classifier head", _RERANKERS, _head),
    Aspect("rerank.prompt", "the reranking prompt", _RERANKERS, diff_field="template"),
    Aspect("rerank.answers", "the order of yes and no", _RERANKERS),
    Aspect("rerank.segment_ids", "the segment ids", _RERANKERS, _missing_if_less),
    Aspect("pooling", "the pooling", (*_EMBEDDERS, *_RERANKERS)),
    Aspect("pooling.refuses_chat", "whether chat requests are accepted", GENERATORS),
    Aspect("pooling.prompt", "whether a prompt's tokens are pooled", _EMBEDDERS),
    Aspect("pooling.dense", "the dense layers", _EMBEDDERS, _missing_if_less),
    Aspect("pooling.attention", "bidirectional attention", _ALL, _missing_if_less),
    Aspect("infill", "the fill-in-the-middle tokens", GENERATORS, _infill, diff_field="tokenizer"),
    Aspect("hyperparameters", "the hyperparameters", _ALL, _hyperparameters),
]
