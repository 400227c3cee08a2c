"""Checks one model, or many."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from endmark.api.commands import flags_of
from endmark.api.reports import Report, joined, left_alone, report_of
from endmark.checks import quantizations
from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.unloadable import finding_for
from endmark.checks.resolve import resolve
from endmark.checks.sources import source_not_checked
from endmark.contract.diff import Behaviour
from endmark.engines.registry import DEFAULT, checked_engines
from endmark.errors import EndmarkError, NotAModel, RepairInterrupted, UsageError
from endmark.formats.gguf.overrides import Overrides
from endmark.locate.loader import Loader, Name
from endmark.locate.names import Found, find_all, find_installed, find_with_source, name_of, only_one, source_among
from endmark.repair.copy import Progress
from endmark.repair.diagnosis import diagnose


def check(
    model: Name,
    *,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
    data: Name | None = None,
    max_length: int | None = None,
) -> Report:
    """Find where `engines` (llama.cpp by default) will depart from a model's contract.

    With `data`, also check that file of training data, truncated to `max_length` tokens, against the model.
    """
    chosen = checked_engines(engines)
    if max_length is not None and (data is None or type(max_length) is not int or max_length < 1):
        raise UsageError("--max-length needs --data" if data is None else "--max-length must be 1 or more tokens")
    name = os.fspath(model)
    beside, found = find_with_source(name, revision)
    one, loader = only_one(name, found), Loader([model], source, overrides, revision)
    report, resolved = _check(one, loader, chosen)
    if data is not None:
        from endmark.api.training import with_data

        report = with_data(report, resolved, chosen, Path(data), max_length)
    elif beside:
        report = joined(name, beside.name, [_check(beside, loader.for_source_beside(), chosen)[0], report])
    flags = flags_of(source, revision, chosen, overrides)
    return replace(report, skipped=(*report.skipped, *left_alone(name)), _flags=flags)


def check_all(
    models: Iterable[Name] = (),
    *,
    installed: bool = False,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """Check every model that the names stand for, and with `installed` those in other programs' caches.

    A model that cannot be read gets a report with the finding `unreadable`.
    """
    chosen = checked_engines(engines)
    names = [models] if isinstance(models, str | os.PathLike) else list(models)
    loader = Loader(names, source, overrides, revision)
    by_argument = {os.fspath(name): list(find_all(os.fspath(name), revision)) for name in names}
    everything = [*chain(*by_argument.values()), *(find_installed() if installed else ())]
    distinct = {name_of(found): found for found in everything}
    beside = [each.name for each in map(source_among, by_argument.values()) if each]
    reports: dict[str, Report] = {}
    behaviours: dict[object, dict[str, Behaviour]] = defaultdict(dict)
    for name, found in distinct.items():
        try:
            if isinstance(found, tuple):
                raise found[1]
            reports[name], resolved = _check(found, loader.for_source_beside() if name in beside else loader, chosen)
            if resolved and len(distinct) > 1 and name not in beside and (identity := quantizations.identity(resolved)):
                behaviours[identity][name] = Behaviour.of(
                    resolved.needed, resolved.view(DEFAULT).applied, resolved.vocabulary
                ).without_tokenizer()
        except EndmarkError as error:
            reports[name] = Report(model=name, findings=(finding_for(error),))
        if progress:
            progress(len(reports), len(distinct))
    for name, finding in (
        each for group in behaviours.values() for each in quantizations.disagreements(group, bool(source))
    ):
        findings = sorted((*reports[name].findings, finding), key=lambda item: item.rank)
        reports[name] = replace(reports[name], findings=tuple(findings))
    for argument, group in by_argument.items():
        first = reports[name_of(group[0])]
        reports[first.model] = replace(first, skipped=(*first.skipped, *left_alone(argument)))
    checked = {source_not_checked(name) for name in beside}
    flags = flags_of(source, revision, chosen, overrides)
    return [
        replace(each, skipped=tuple(s for s in each.skipped if s not in checked), _flags=flags)
        for each in reports.values()
    ]


def _check(found: Found, loader: Loader, chosen: tuple[str, ...]) -> tuple[Report, ResolvedModel | None]:
    try:
        model = loader.load(found)
    except NotAModel as error:
        return Report(model=found.name, skipped=(Skipped("all", error.cause),)), None
    except RepairInterrupted as error:
        return Report(model=found.name, findings=(finding_for(error),)), None
    resolved = resolve(model.loaded)
    return report_of(model.name, diagnose(resolved, chosen)), resolved
