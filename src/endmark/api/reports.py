"""What `check` and `fix` return."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from endmark.api.commands import Commands, Flags
from endmark.api.report_text import findings_lines, repair_advice, skipped_lines, tally
from endmark.checks.findings import Finding, Skipped
from endmark.checks.sources import source_not_checked
from endmark.colours import style, unstyled
from endmark.locate.folders import nested_models
from endmark.repair.diagnosis import Diagnosis
from endmark.text import harmless, listed, printable


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a check found in one model."""

    model: str
    findings: tuple[Finding, ...] = ()
    """The most severe first."""
    skipped: tuple[Skipped, ...] = ()
    _flags: Flags = field(default=(), repr=False, compare=False)
    """Those of the call that made it, which the commands in its text repeat."""

    def __str__(self) -> str:
        """What `endmark check` prints."""
        return "\n".join(harmless(unstyled(line)) for line in report_lines(self, Commands(self._flags)))

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)


def with_whole_commands(report: Report, commands: Commands, model: str | None = None) -> Report:
    """The commands in its advice are for `model`, by default its own."""
    findings = (replace(each, cure=commands.completed(each.cure, model or report.model)) for each in report.findings)
    return replace(report, findings=tuple(findings))


def report_lines(report: Report, commands: Commands) -> Iterator[str]:
    yield from findings_lines(with_whole_commands(report, commands).findings)
    yield from skipped_lines(report.skipped)
    yield f"{style(printable(report.model), 'bold')}: {tally(report.findings, report.skipped)}"
    yield from how_to_repair(report, commands)


def how_to_repair(report: Report, commands: Commands) -> list[str]:
    is_fixable = any(finding.fixable for finding in report.findings)
    return list(repair_advice(report.findings, commands.command("fix", report.model))) if is_fixable else []


def report_of(name: str, diagnosis: Diagnosis) -> Report:
    return Report(model=name, findings=diagnosis.findings, skipped=diagnosis.skipped)


def joined(name: str, source_name: str, reports: Sequence[Report]) -> Report:
    """One report for a source model and the GGUFs in its folder. Each finding names its model."""
    findings = [replace(f, evidence=f"{each.model}: {f.evidence}") for each in reports for f in each.findings]
    skipped = (
        Skipped("model", f"{each.model}: {skip.reason}") if skip.check == "all" else skip
        for each in reports
        for skip in each.skipped
        if skip != source_not_checked(source_name)
    )
    findings.sort(key=lambda finding: finding.rank)
    return Report(model=name, findings=tuple(findings), skipped=tuple(dict.fromkeys(skipped)))


def left_alone(name: str) -> tuple[Skipped, ...]:
    """Names the source models that lie under a folder, such as its checkpoints."""
    nested = nested_models(Path(name)) if os.path.isdir(name) else []  # noqa: PTH112 - Path.is_dir can raise.
    paths = listed(str(Path(name, each)) for each in nested)
    reason = f"each of these holds a model of its own, which was neither checked nor repaired: {paths}"
    return (Skipped("folder", reason),) if nested else ()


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
