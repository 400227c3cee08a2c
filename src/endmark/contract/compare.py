"""Compares what a model needs with what an engine does, aspect by aspect."""

from collections.abc import Collection
from typing import NamedTuple

from endmark.contract.aspects import ASPECTS, Aspect, Difference, DifferenceKind
from endmark.contract.values import NOT_APPLICABLE, AppliedContract, NeededContract, Unknown


class NotCompared(NamedTuple):
    aspect: Aspect
    why: Unknown


class Comparison(NamedTuple):
    """Each aspect that applies is in `compared` or in `not_compared`."""

    needed: NeededContract
    applied: AppliedContract
    differences: tuple[Difference, ...]
    compared: tuple[Aspect, ...]
    not_compared: tuple[NotCompared, ...]
    tolerated: tuple[Difference, ...] = ()
    """Differences of the tokenizer that touch few inputs, and that a faithful conversion has too."""

    @property
    def engine(self) -> str:
        return self.applied.engine

    def of(self, aspect: str, *hows: DifferenceKind) -> list[Difference]:
        return [found for found in self.differences if found.aspect == aspect and (not hows or found.how in hows)]

    def without(self, aspects: Collection[str]) -> "Comparison":
        """Without the differences of those aspects, and of their parts."""
        kept = (
            each
            for each in self.differences
            if each.aspect not in aspects and each.aspect.partition(".")[0] not in aspects
        )
        return self._replace(differences=tuple(kept))

    def tokens(self, aspect: str, *hows: DifferenceKind) -> list[int]:
        return [token for found in self.of(aspect, *hows) for token in found.tokens]


def compare(needed: NeededContract, applied: AppliedContract) -> Comparison:
    found: list[Difference] = []
    compared, not_compared = [], []
    for aspect in ASPECTS:
        values = needed[aspect.name], applied[aspect.name]
        if needed.kind not in aspect.kinds or any(value is NOT_APPLICABLE for value in values):
            continue
        if unknown := [NotCompared(aspect, value) for value in values if isinstance(value, Unknown)]:
            not_compared += unknown
        else:
            compared.append(aspect)
        if (wanted := needed.known_or_assumed(aspect.name)) and applied.known_or_assumed(aspect.name):
            found += (d._replace(evidence=wanted.evidence) for d in aspect.differences(aspect.name, needed, applied))
    tolerated = tuple(each for each in found if each.example and each.example.is_slight)
    differences = tuple(each for each in found if each not in tolerated)
    return Comparison(needed, applied, differences, tuple(compared), tuple(not_compared), tolerated)
