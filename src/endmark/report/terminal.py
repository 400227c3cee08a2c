"""Text for people. Every line is safe to print; colours are dropped where they are not wanted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from endmark.api import Description, Repair, Report
from endmark.contract import GENERATORS, Contract
from endmark.findings import SEVERITIES, Finding
from endmark.report.style import style
from endmark.text import counted, excerpt, printable

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_FIELDS = {
    "chat": ("prefix", "suffix", "stop", "eos"),
    "base": ("prefix", "suffix", "stop", "eos"),
    "embedding": ("prefix", "suffix", "pooling"),
    "reranker": ("pair", "prompt", "pooling"),
}


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns under a bold first row. A row's last cell may be any length."""
    widths = [max(len(row[column]) for row in rows if column < len(row) - 1) for column in range(len(rows[0]) - 1)]
    for index, row in enumerate(rows):
        line = "  ".join([*(cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)), row[-1]])
        yield style(line, "bold") if index == 0 else line.rstrip()


def description_lines(description: Description) -> Iterator[str]:
    contract, fields = description.contract, _FIELDS[description.kind]
    yield style(printable(description.model), "bold")
    for field in ("kind", *fields):
        value = description.kind if field == "kind" else _value(contract, field, description)
        yield f"  {field:<8} {value}"
        yield from (style(f"{'':13}{printable(str(item))}", "dim") for item in description.evidence[field])
    if description.source_hint:
        yield f"  hint     the file's base model is {excerpt(description.source_hint)}; --source takes its origin"
    yield ""
    rows = [("engine", *fields)]
    for name, applied in description.engines.items():
        unknown = description.unknown_engines.get(name)
        rows.append((name, f"unknown: {unknown}") if unknown else (name, *(_value(applied, f) for f in fields)))
    yield from table(rows)
    stopping = {token for applied in description.engines.values() for token in applied.stop} - set(contract.stop)
    if description.kind in GENERATORS and stopping:
        yield f"\nFurther stops: {_tokens(sorted(stopping), description)}"


def _value(contract: Contract, field: str, names: Description | None = None) -> str:
    value = getattr(contract, field)
    if field == "prompt" and value:
        return f'"{excerpt(value, 60)}"' if names else "yes"
    if isinstance(value, str):
        return value
    return _tokens([value] if isinstance(value, int) else value or (), names)


def _tokens(items: Iterable[int | str], names: Description | None) -> str:
    texts = names.tokens if names else {}
    shown = (f"{excerpt(texts[i])} ({i})" if isinstance(i, int) and i in texts else str(i) for i in items)
    return " ".join(shown) or "none"


def finding_lines(finding: Finding) -> Iterator[str]:
    label = style(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity], "bold")
    yield f"{label} {style(printable(finding.summary), 'bold')}"
    yield f"  {printable(finding.evidence)}"
    if finding.cure:
        yield f"  {style('fix', 'green') if finding.fixable else 'help'}: {printable(finding.cure)}"


def tally(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    return ", ".join(counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]) or "ok"


def report_lines(report: Report, fix_command: str | None = None) -> Iterator[str]:
    for finding in report.findings:
        yield from finding_lines(finding)
        yield ""
    yield from (f"skipped[{skipped.check}] {printable(skipped.reason)}" for skipped in report.skipped)
    yield f"{style(printable(report.model), 'bold')}: {tally(report)}"
    if fix_command and any(finding.fixable for finding in report.findings):
        yield f"To repair: {printable(fix_command)}"


def repair_lines(repair: Repair) -> Iterator[str]:
    name = printable(repair.before.model)
    yield f"{name}: {counted(len(repair.edits), 'edit')}" if repair.edits else f"{name}: nothing to edit"
    yield from (f"  {style(printable(edit), 'green')}" for edit in repair.edits)
    yield ""
    for finding in repair.after.findings:
        yield from finding_lines(finding)
        yield ""
    if repair.output:
        yield f"Wrote {printable(str(repair.output))}: {tally(repair.after)}"
    elif repair.edits:
        yield f"Dry run; nothing was written. With these edits: {tally(repair.after)}. Add -o OUT to make them."
