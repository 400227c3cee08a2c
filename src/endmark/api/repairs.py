"""What `fix` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from endmark.api.reports import Report


@dataclass(frozen=True, kw_only=True)
class Repair:
    """The edits of a repair, and their effect."""

    edits: tuple[str, ...]
    """Each changed key and its new value, in words."""
    before: Report
    after: Report
    """What `check` says once the edits are made."""
    output: Path | None = None
    """The repaired file or folder; None after a dry run."""
    notes: tuple[str, ...] = ()
    """What else the user should know."""
    diff: str = ""
    """For a source folder, the change to its files."""
    launch_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """After a dry run: for each chosen engine that has them, the flags that correct the model without an edit."""
    engines: tuple[str, ...] = ()
    """The engines that it is for."""
