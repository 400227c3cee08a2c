"""What a check reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Severity: TypeAlias = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A harmful difference between what a model needs and what an engine will do."""

    rule: str
    severity: Severity
    engines: tuple[str, ...]
    summary: str
    """What the user will see happen."""
    evidence: str
    cure: str
    """The edits if `fixable`, or else what does help. Empty where nothing needs doing."""
    fixable: bool
    """Whether `fix`, with the same source and engines, removes this finding."""

    @property
    def rank(self) -> int:
        """For sorting, the most severe first."""
        return SEVERITIES.index(self.severity)

    @property
    def message(self) -> str:
        return f"{self.summary}: {self.evidence}"


@dataclass(frozen=True)
class Skipped:
    """A check that could not run."""

    check: str
    reason: str
