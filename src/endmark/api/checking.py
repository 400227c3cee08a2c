"""Checks one model, or many."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from endmark.contract.sides import Side
from endmark.errors import EndmarkError, NotAModel, RepairInterrupted
from endmark.profiles.registry import DEFAULT, checked_engines, engines_for
from endmark.read.locate.names import Found, find_all, find_installed, find_one
from endmark.read.models import Loader, Name
from endmark.read.overrides import Overrides
from endmark.repair.copy import Progress
from endmark.resolve.case import Case
from endmark.rules import files, fleet
from endmark.rules.diagnose import Diagnosis, diagnose
from endmark.rules.findings import Finding, Skipped


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a check found in one model."""

    model: str
    findings: tuple[Finding, ...] = ()
    """The most severe first."""
    skipped: tuple[Skipped, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)


def check(
    model: Name,
    *,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
) -> Report:
    """Find where `engines` (llama.cpp by default) will depart from a model's contract."""
    chosen = checked_engines(engines)
    found = find_one(os.fspath(model), revision)
    return _check(found, Loader([model], source, overrides, revision), chosen)[0]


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
    everything = [found for name in names for found in find_all(os.fspath(name), revision)]
    everything += find_installed() if installed else ()
    distinct = {found[0] if isinstance(found, tuple) else found.name: found for found in everything}
    reports: dict[str, Report] = {}
    sides: dict[object, dict[str, Side]] = defaultdict(dict)
    for name, found in distinct.items():
        try:
            if isinstance(found, tuple):
                raise found[1]
            reports[name], case = _check(found, loader, chosen)
            if case and len(distinct) > 1 and (identity := fleet.identity(case)):
                sides[identity][name] = Side.of(case.needed, case.view(DEFAULT).applied, case.vocabulary).lightened()
        except EndmarkError as error:
            reports[name] = Report(model=name, findings=(files.finding_for(error),))
        if progress:
            progress(len(reports), len(distinct))
    for name, finding in (each for group in sides.values() for each in fleet.disagreements(group, bool(source))):
        findings = sorted((*reports[name].findings, finding), key=lambda item: item.rank)
        reports[name] = replace(reports[name], findings=tuple(findings))
    return list(reports.values())


def _check(found: Found, loader: Loader, chosen: tuple[str, ...]) -> tuple[Report, Case | None]:
    try:
        model = loader.load(found)
    except NotAModel as error:
        return Report(model=found.name, skipped=(Skipped("all", error.cause),)), None
    except RepairInterrupted as error:
        return Report(model=found.name, findings=(files.finding_for(error),)), None
    case = Case(model.reading)
    return report_of(model.name, diagnose(case, engines_for(case.facts, chosen))), case


def report_of(name: str, diagnosis: Diagnosis) -> Report:
    return Report(model=name, findings=diagnosis.findings, skipped=diagnosis.skipped)
