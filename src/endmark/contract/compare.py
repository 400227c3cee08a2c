"""The only place that decides whether an engine departs from what a model needs, and what is tolerated."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from endmark.contract.template import rendering_differences
from endmark.contract.tokenizer import Mismatch, mismatches
from endmark.contract.values import GENERATORS, AppliedContract, End, Evidence, NeededContract, NoEnd

How: TypeAlias = Literal["missing", "unwanted", "wrong", "doubled", "split"] | NoEnd


class Difference(NamedTuple):
    field: str
    """One of the Contract's, or an aspect of one after a dot, such as `prefix.chat`."""
    how: How
    needed: Any
    applied: Any
    tokens: tuple[int, ...] = ()
    """The ids at fault, where those are not the whole value."""
    evidence: tuple[Evidence, ...] = ()
    """Why the model needs its value."""
    subject: str = ""
    """The probe chat that shows it."""
    example: Mismatch | None = None
    """For the tokenizer: a text that shows it."""

    @property
    def because(self) -> str:
        return "; ".join(map(str, self.evidence))


class Differences(tuple[Difference, ...]):
    def of(self, field: str, *hows: How) -> list[Difference]:
        return [found for found in self if found.field == field and (not hows or found.how in hows)]

    def tokens(self, field: str, *hows: How) -> list[int]:
        return [token for found in self.of(field, *hows) for token in found.tokens]


def compare(needed: NeededContract, applied: AppliedContract) -> Differences:
    """Every difference that matters to this kind of model, in the fields that are known of the engine."""
    if needed.kind in GENERATORS:
        found = [*_stops(needed, applied), *_ends(needed, applied), *_chat(needed, applied)]
    elif needed.kind == "embedding":
        found = [*_ends(needed, applied), *_pooling(needed, applied)]
    else:
        found = [*_scoring(needed, applied)]
    found += [*_tokenizer(needed, applied), *_attention(needed, applied)]
    return Differences(each for each in found if each.field.partition(".")[0] not in applied.unknown)


def slight_mismatches(needed: NeededContract, applied: AppliedContract) -> list[Mismatch]:
    """What `compare` tolerates of the tokenizer, because a faithful conversion has it too."""
    return [found for found in mismatches(needed.tokenizer, applied.tokenizer) if found.is_slight]


def _tokenizer(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    for found in mismatches(needed.tokenizer, applied.tokenizer):
        if not found.is_slight:
            wanted, actual = map(found.in_words, (found.needed, found.applied))
            yield Difference(f"tokenizer.{found.aspect}", "wrong", wanted, actual, found.tokens, example=found)


def _attention(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if needed.is_bidirectional and applied.is_bidirectional is False:
        wanted, actual = "of tokens that look both ways", "of tokens that look back only"
        evidence = needed.evidence.get("is_bidirectional", ())
        yield Difference("pooling.attention", "missing", wanted, actual, evidence=evidence)


def _value(needed: NeededContract, applied: AppliedContract, field: str) -> Iterator[Difference]:
    wanted, actual = getattr(needed, field), getattr(applied, field)
    if wanted != actual:
        how: How = "unwanted" if wanted in (None, ()) else "missing" if actual in (None, ()) else "wrong"
        yield Difference(field, how, wanted, actual, evidence=needed.evidence.get(field, ()))


def _stops(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    sure = applied.sure_stops
    if missing := tuple(token for token in needed.stop if sure.isdisjoint(needed.alternatives.get(token, {token}))):
        yield Difference("stop", "missing", needed.stop, applied.stop, missing, needed.evidence.get("stop", ()))
    for token in applied.stop:
        if token not in needed.stop and (why := needed.why_no_end(token)):
            yield Difference("stop", why, needed.stop, applied.stop, (token,))
    if early := tuple(text for text in applied.stop_strings if any(text in part for part in needed.before_answer)):
        yield Difference("stop.strings", "mid-turn", (), early)
    yield from _value(needed, applied, "eos")


def _ends(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    # A first token that the template writes too is harmless, as the engine keeps one of the two.
    is_written_anyway = not (needed.prefix or needed.rules_out_prefix) and applied.prefix == (needed.opening or ())[:1]
    ends: tuple[End, ...] = ("suffix",) if is_written_anyway else ("prefix", "suffix")
    for end in ends:
        yield from _value(needed, applied, end)


def _chat(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if applied.refuses_chat:
        yield Difference("pooling", "unwanted", None, applied.pooling)
    if split := tuple(filter(applied.splits, needed.markers)):
        yield Difference("tokenizer.markers", "split", needed.markers, split, split)
    if needed.template and applied.template:
        for chat, theirs, ours in rendering_differences(needed.template, applied.template):
            yield Difference("template", "wrong", theirs, ours, subject=chat)
    elif needed.template:
        yield Difference("template", "missing", "present", "absent")
    if needed.opening is None:
        return
    stripped = len(applied.chat_strips) if _starts_with(needed.opening, applied.chat_strips) else 0
    wanted, actual = needed.prefix or needed.opening[:1], (*applied.chat_adds, *needed.opening[stripped:])
    if applied.prefix and _starts_with(actual, applied.prefix * 2):
        yield Difference("prefix.chat", "doubled", wanted, actual)
    elif not _starts_with(actual, wanted) or (applied.chat_adds and not wanted):
        yield Difference("prefix.chat", "wrong" if applied.chat_adds else "missing", wanted, actual)


def _starts_with(tokens: tuple[int, ...], start: tuple[int, ...]) -> bool:
    return tokens[: len(start)] == start


def _pooling(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    if needed.pooling:
        yield from _value(needed, applied, "pooling")
    if not needed.pools_prompt:
        yield Difference("pooling.prompt", "unwanted", False, True)
    if applied.dense_layers is not None and applied.dense_layers < needed.dense_layers:
        evidence = needed.evidence.get("dense_layers", ())
        yield Difference("pooling.dense", "missing", needed.dense_layers, applied.dense_layers, evidence=evidence)


def _scoring(needed: NeededContract, applied: AppliedContract) -> Iterator[Difference]:
    yield from _value(needed, applied, "prompt")
    if needed.pair and applied.pair:
        yield from _value(needed, applied, "pair")
    if needed.pooling == "rank":
        yield from _value(needed, applied, "pooling")
