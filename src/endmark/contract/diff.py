"""How two models differ in what an engine does with them: each is compared with what the other gets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from endmark.contract.compare import Differences, compare
from endmark.contract.values import AppliedContract, NeededContract, plain
from endmark.contract.vocabulary import Vocabulary
from endmark.text import excerpt


class Side(NamedTuple):
    """One model in one engine."""

    gets: NeededContract
    """What the engine does, as a demand on the other model. Its harmless further stops are left out."""
    applied: AppliedContract
    words: Mapping[str, str]
    """Each field's value, for people."""
    is_authority: bool = False
    """Whether it says what both should do, as a source does. What the other has besides is then harmless."""

    @classmethod
    def of(cls, needed: NeededContract, applied: AppliedContract, vocabulary: Vocabulary) -> "Side":
        found, describe = compare(needed, applied), vocabulary.describe_all
        harmful = {
            token: why for token in applied.stop if token not in needed.stop and (why := needed.why_no_end(token))
        }
        split = frozenset(found.tokens("tokenizer.markers"))
        stop = tuple(token for token in applied.stop if token in needed.stop or token in harmful)
        gets = replace(
            needed,
            **vars(replace(plain(applied), stop=stop)),
            why_no_end=harmful.get,
            opening=None,
            markers=tuple(token for token in needed.markers if token not in split),
            is_bidirectional=needed.is_bidirectional if applied.is_bidirectional is None else applied.is_bidirectional,
            pools_prompt=True,
            dense_layers=applied.dense_layers or 0,
        )
        words = {name: describe(getattr(applied, name)) for name in ("prefix", "suffix", "stop")} | {
            "eos": "none" if applied.eos is None else vocabulary.describe(applied.eos),
            "pair": vocabulary.describe_pair(applied.pair),
            "pooling": applied.pooling or "none",
            "pooling.dense": f"followed by {applied.dense_layers} dense layers",
            "prompt": f'"{excerpt(applied.prompt)}"' if applied.prompt else "none",
            "tokenizer.markers": f"one that splits {describe(sorted(split))} of the template's markers",
        }
        return cls(gets, replace(applied, splits=split.__contains__, refuses_chat=False, by_chance=frozenset()), words)

    def lightened(self) -> "Side":
        """Without the tokenizer, which holds the whole vocabulary, so that many can be kept."""
        return self._replace(gets=replace(self.gets, tokenizer=None), applied=replace(self.applied, tokenizer=None))


def changes_between(a: Side, b: Side) -> list[tuple[str, str, str]]:
    """Each field or aspect that differs, with both sides in words."""
    # Where a side has no words of its own for an aspect, the difference brings them.
    seen = [(found, found.needed, found.applied) for found in _against(a, b)]
    seen += [(found, found.applied, found.needed) for found in _against(b, a)]
    changes: dict[str, tuple[str, str, str]] = {}
    for found, *values in seen:
        place = f" for the chat {found.subject}" if found.subject else ""
        first, second = (
            side.words.get(found.field, f"{value}{place}") for side, value in zip((a, b), values, strict=True)
        )
        changes.setdefault(found.field, (found.field, first, second))
    return list(changes.values())


def _against(one: Side, other: Side) -> Differences:
    gets, unknown = one.gets, {**one.applied.unknown, **other.applied.unknown}
    if other.is_authority and not one.is_authority:
        gets = replace(gets, stop=tuple(filter(gets.why_no_end, gets.stop)), template=None)
    return compare(gets, replace(other.applied, unknown=unknown))
