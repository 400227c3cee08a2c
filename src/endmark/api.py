"""The functions behind the commands. `endmark` re-exports them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from endmark.contract import Contract, Evidence, Kind
from endmark.engines.profiles import ENGINES, OLDER_BUILDS, engine_names
from endmark.errors import ModelError, UsageError, reason
from endmark.findings import Finding, Skipped
from endmark.gguf import keys
from endmark.gguf.writer import encode_header
from endmark.loading import Model, load
from endmark.repair.copy import Progress, write_copy
from endmark.repair.plan import plan_repair
from endmark.resolve.overrides import Overrides
from endmark.resolve.resolution import resolve
from endmark.rules.case import Case
from endmark.rules.diagnose import Diagnosis, diagnose

Name: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a model needs, why, and what each engine will do."""

    model: str
    kind: Kind
    contract: Contract
    evidence: Mapping[str, tuple[Evidence, ...]]
    """By the name of the contract's field, and `kind`."""
    engines: Mapping[str, Contract]
    unknown_engines: Mapping[str, str]
    """The engines whose entry in `engines` is empty because nothing can be said, each with the reason."""
    tokens: Mapping[int, str]
    """The text of every id named above."""
    source_hint: str | None
    """The base model that the file names. It is often the source's parent, so it is never used."""


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    findings: tuple[Finding, ...]
    """The most severe first."""
    skipped: tuple[Skipped, ...]

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return all(finding.severity != "error" for finding in self.findings)


@dataclass(frozen=True, kw_only=True)
class Repair:
    edits: tuple[str, ...]
    """Each changed key and its new value, in words."""
    before: Report
    after: Report
    """What `check` says once the edits are made."""
    output: Path | None
    """The file that was written; None after a dry run."""


def show(
    model: Name,
    *,
    source: Name | None = None,
    overrides: Overrides | None = None,
    revision: str | None = None,
) -> Description:
    """Resolve a model's contract, and set every engine's reading beside it."""
    loaded = _load(model, source, overrides, revision)
    case = Case(loaded.facts, resolve(loaded.facts))
    views = [case.view(name) for name in (ENGINES[0], *OLDER_BUILDS, *ENGINES[1:])]
    contracts = [case.contract, *(view.contract for view in views)]
    ids = {
        token
        for contract in contracts
        for part in (
            contract.prefix,
            contract.suffix,
            contract.pair,
            contract.stop,
            [contract.eos],
            contract.answers,
        )
        for token in part or ()
        if isinstance(token, int) and token in case.vocabulary
    }
    return Description(
        model=loaded.name,
        kind=case.kind,
        contract=case.contract,
        evidence=case.resolution.evidence,
        engines={view.name: view.contract for view in views},
        unknown_engines={view.name: view.unknown for view in views if view.unknown},
        tokens={token: case.vocabulary.text(token) for token in sorted(ids)},
        source_hint=None if case.source else case.metadata.text(keys.BASE_MODEL_URL) or None,
    )


def check(
    model: Name,
    *,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
) -> Report:
    """Find where `engines` (llama.cpp by default) will depart from a model's contract."""
    chosen = _chosen(engines)
    loaded = _load(model, source, overrides, revision)
    return _report(loaded.name, diagnose(loaded.facts, chosen))


def fix(
    model: Name,
    *,
    output: Name | None = None,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Repair:
    """Plan the edits that make `engines` right, and write the repaired file to `output` if one is given."""
    chosen = _chosen(engines)
    loaded = _load(model, source, overrides, revision)
    if loaded.header is None or loaded.path is None:
        raise UsageError(f"{loaded.name} is a source model; fix repairs GGUF files, so convert it first")
    plan = plan_repair(loaded.facts, chosen)
    target = None if output is None else Path(output)
    if target is not None:
        try:
            if target.exists() and target.samefile(loaded.path):
                raise UsageError(f"{target} is the model itself; -o needs another name")
            with loaded.path.open("rb", buffering=0) as stream:
                write_copy(stream, loaded.header, encode_header(loaded.header, plan.edits), target, force, progress)
        except OSError as error:
            raise ModelError(f"{error.filename or loaded.name}: {reason(error)}") from error
    return Repair(
        edits=tuple(edit.shown for edit in plan.edits),
        before=_report(loaded.name, plan.before),
        after=_report(str(target or loaded.name), plan.after),
        output=target,
    )


def _chosen(engines: Iterable[str]) -> tuple[str, ...]:
    return engine_names([engines] if isinstance(engines, str) else engines)


def _load(model: Name, source: Name | None, overrides: Overrides | None, revision: str | None) -> Model:
    return load(os.fspath(model), None if source is None else os.fspath(source), overrides or {}, revision)


def _report(name: str, diagnosis: Diagnosis) -> Report:
    return Report(model=name, findings=diagnosis.findings, skipped=diagnosis.skipped)
