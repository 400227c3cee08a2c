"""Text for people. Every line is safe to print; colours are dropped where they are not wanted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from endmark.api.commands import Commands
from endmark.api.report_text import findings_lines, skipped_lines, tally
from endmark.api.reports import Report, how_to_repair, report_lines, with_whole_commands
from endmark.checks.findings import Skipped
from endmark.colours import style
from endmark.contract.values import GENERATORS, Contract
from endmark.proof.outcome import Outcome
from endmark.text import counted, excerpt, listed, printable

if TYPE_CHECKING:
    from endmark.api.describing import Description
    from endmark.api.diffing import Change
    from endmark.api.reports import Repair

# What `show` prints for each kind of model.
_FIELDS = {
    **dict.fromkeys(GENERATORS, ("prefix", "suffix", "stop", "eos")),
    "embedding": ("prefix", "suffix", "pooling"),
    "reranker": ("pair", "prompt", "pooling"),
}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns under a bold first row. A row's last cell may be any length."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows if column < len(row) - 1) for column in range(len(rows[0]) - 1)]
    for index, row in enumerate(rows):
        line = "  ".join([*(cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)), row[-1]])
        yield style(line, "bold") if index == 0 else line.rstrip()


def description_lines(description: "Description") -> Iterator[str]:
    contract, fields = description.contract, _FIELDS[description.kind]
    yield style(printable(description.model), "bold")
    for field in ("kind", *fields):
        value = description.kind if field == "kind" else _value(contract, field, description)
        yield f"  {field:<8} {value}"
        yield from (style(f"{'':13}{printable(str(item))}", "dim") for item in description.evidence[field])
    if description.source_hint:
        base = excerpt(description.source_hint)
        yield f"  hint     the file's base model is {base}; --source needs the model itself, not its base"
    yield ""
    rows = [("engine", *fields)]
    for name, applied in description.engines.items():
        unknown = description.unknown_engines.get(name)
        rows.append((name, f"unknown: {unknown}") if unknown else (name, *(_value(applied, f) for f in fields)))
    yield from table(rows)
    stopping = {token for applied in description.engines.values() for token in applied.stop} - set(contract.stop)
    if description.kind in GENERATORS and stopping:
        yield f"\nFurther stop tokens of some engines: {_tokens(sorted(stopping), description)}"


def _value(contract: Contract, field: str, names: "Description | None" = None) -> str:
    value = getattr(contract, field)
    if field == "prompt" and value:
        return f'"{excerpt(value, 60)}"' if names else "yes"
    if isinstance(value, str):
        return value
    return _tokens([value] if isinstance(value, int) else value or (), names)


def _tokens(items: Iterable[int | str], names: "Description | None") -> str:
    texts = names.tokens if names else {}
    shown = (f"{excerpt(texts[i])} ({i})" if isinstance(i, int) and i in texts else str(i) for i in items)
    return " ".join(shown) or "none"


def check_lines(reports: Sequence[Report], commands: Commands) -> Iterator[str]:
    """Each model's findings. Several models get headings, and a table at the end."""
    if len(reports) == 1:
        yield from report_lines(reports[0], commands)
        return
    # What holds for many, such as that there was no source, is said once.
    counts = Counter(skipped for report in reports for skipped in report.skipped if skipped.check != "all")
    shared = [skipped for skipped, count in counts.items() if count > 1]
    for report in reports:
        own = [skipped for skipped in report.skipped if skipped not in shared]
        if not report.findings and all(skipped.check == "all" for skipped in own):
            continue
        yield from [style(printable(report.model), "bold"), ""]
        yield from findings_lines(with_whole_commands(report, commands).findings)
        yield from skipped_lines(own)
        if advice := how_to_repair(report, commands):
            yield from [*advice, ""]
    rows = [
        (each.model, tally(each.findings, each.skipped), " ".join(dict.fromkeys(f.rule for f in each.findings)))
        for each in reports
    ]
    yield from table([("model", "result", "rules"), *rows]) if rows else ()
    for count in dict.fromkeys(map(counts.__getitem__, shared)):
        lines = skipped_lines(skipped for skipped in shared if counts[skipped] == count)
        yield from (f"{line} ({counted(count, 'model')})" for line in lines)
    yield f"{counted(len(reports), 'model')}, {sum(not report.ok for report in reports)} with errors"


def repair_lines(repair: "Repair", undo_command: str | None, check_command: str) -> Iterator[str]:
    """`undo_command` is given for a repair in place."""
    elsewhere = [each for each in repair.after.findings if each.engines and {*each.engines}.isdisjoint(repair.engines)]
    after = replace(repair.after, findings=tuple(each for each in repair.after.findings if each not in elsewhere))
    name, result = printable(repair.before.model), tally(after.findings, after.skipped)
    yield f"{name}: {counted(len(repair.edits), 'edit')}" if repair.edits else f"{name}: nothing to edit"
    yield from (f"  {style(printable(edit), 'green')}" for edit in repair.edits)
    for line in ["", *repair.diff.splitlines()] if repair.diff else ():
        yield style(line, _DIFF_COLOURS[line[0]]) if line[:1] in _DIFF_COLOURS else line
    yield ""
    yield from findings_lines(after.findings)
    yield from skipped_lines(after.skipped)
    if elsewhere:
        rules = listed(dict.fromkeys(each.rule for each in elsewhere))
        engines = listed(dict.fromkeys(engine for each in elsewhere for engine in each.engines))
        # After a dry run no file has the edits yet.
        pointer = f" To see it: {printable(check_command)}" if repair.output or not repair.edits else ""
        yield f"Left for {engines}, which you did not choose: {rules}.{pointer}"
    if repair.output is None:
        yield f"Dry run; with these edits: {result}. Make them with -o OUT or --in-place." if repair.edits else result
    elif undo_command is None:
        yield f"Wrote {printable(str(repair.output))}: {result}"
    else:
        yield f"Repaired in place: {result}. To go back: {printable(undo_command)}" if repair.edits else result
    yield from map(printable, repair.notes)


def comparison_lines(before: Sequence[Outcome], after: Sequence[Outcome]) -> Iterator[str]:
    """The checks of two runs of `verify`, side by side, with the detail of each side that has something to say."""
    runs = [{each.name: (each.status, each.detail) for each in run} for run in (before, after)]
    rows = [("check", "before", "after", "detail")]
    for name in dict.fromkeys([*runs[1], *runs[0]]):
        (old, old_detail), (new, new_detail) = (run.get(name, ("", "")) for run in runs)
        rows.append((name, old, new, new_detail or old_detail))
        rows += [("", "", "", f"before: {old_detail}")] if old_detail and new_detail not in ("", old_detail) else []
    return table(rows)


def probe_lines(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """One table in three parts. `outcomes` are in the order of those."""
    _, *rows = table([("check", "status", "detail"), *((each.name, each.status, each.detail) for each in outcomes)])
    faults: list[str] = []
    features: list[str] = []
    others: list[str] = []
    for outcome, row in zip(outcomes, rows, strict=True):
        part = others if outcome.status != "fail" else features if outcome.is_lacking_feature else faults
        part.append(row)
    yield style("Faults in this deployment:", "bold") + ("" if faults else " none found")
    yield from faults
    for title, part in ("Features that the server lacks:", features), ("Other checks:", others):
        if part:
            yield from ("", style(title, "bold"), *part)


def change_lines(changes: Sequence["Change"], skipped: Sequence[Skipped]) -> Iterator[str]:
    yield from (f"{style(f'differs[{each.field}]', 'yellow', 'bold')} {printable(each.message)}" for each in changes)
    yield from skipped_lines(skipped)
    yield counted(len(changes), "difference") if changes else "no difference"
