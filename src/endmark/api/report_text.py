"""The parts of a report as text. Every line is safe to print; colours are dropped where they are not wanted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from endmark.checks.findings import SEVERITIES, Finding, MarkedText, Skipped
from endmark.colours import style
from endmark.text import counted, listed, printable

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


def findings_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        label = style(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity], "bold")
        yield f"{label} {style(printable(finding.summary), 'bold')}"
        yield from _evidence_lines(finding)
        if finding.cure:
            yield f"  {style('fix', 'green') if finding.fixable else 'help'}: {printable(finding.cure)}"
        yield ""


def _evidence_lines(finding: Finding) -> Iterator[str]:
    evidence = finding.evidence
    if not isinstance(evidence, MarkedText):
        yield f"  {printable(evidence)}"
        return
    from rich.cells import cell_len

    yield f"  {evidence.before}{evidence.marked}{evidence.after}"
    carets = style("^" * max(1, cell_len(evidence.marked)), _COLOURS[finding.severity])
    yield f"  {' ' * cell_len(evidence.before)}{carets} {evidence.label}"


def skipped_lines(skipped: Iterable[Skipped]) -> list[str]:
    """A reason that holds for several engines takes one line."""
    checks: dict[str, list[str]] = {}
    for each in skipped:
        checks.setdefault(each.reason, []).append(each.check)
    return [f"skipped[{', '.join(names)}] {printable(reason)}" for reason, names in checks.items()]


def tally(findings: Iterable[Finding], skipped: Iterable[Skipped]) -> str:
    if any(each.check == "all" for each in skipped):
        return "skipped"
    counts = Counter(finding.severity for finding in findings)
    # Most chat templates get a note, which alone is nothing wrong.
    is_ok = not (counts["error"] or counts["warning"])
    return ", ".join(
        ["ok"] * is_ok + [counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    )


def repair_advice(findings: Sequence[Finding], command: str) -> Iterator[str]:
    """For findings of which `command` repairs some."""
    errors = [finding for finding in findings if finding.severity == "error"]
    left = listed(dict.fromkeys(finding.rule for finding in errors if not finding.fixable))
    if errors and not any(finding.fixable for finding in errors):
        yield f"No edit repairs {left}; see the help for each above."
        return
    if left:
        yield f"No edit repairs {left}; see the help for each above. For the rest:"
    yield f"To repair: {printable(command)}"
