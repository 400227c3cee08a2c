"""Compares a model with every engine, runs the rules on the differences, and turns their faults into findings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from endmark.contract.compare import compare
from endmark.contract.terms import FIELDS
from endmark.profiles.registry import PROFILES
from endmark.read.gguf.metadata import Edit
from endmark.read.source.tasks import not_handled
from endmark.resolve.case import Case
from endmark.rules import (
    attention,
    early_stops,
    fidelity,
    infill,
    loading,
    markers,
    packaging,
    pooling,
    prefix,
    rerank,
    source_flaws,
    sources,
    stops,
    suffix,
    templates,
    tokenizer,
    tokenizer_keys,
    tokenizer_kind,
    tokenizer_split,
)
from endmark.rules.findings import Finding, Skipped
from endmark.rules.rule import FIX_THE_GGUF, Fault
from endmark.text import listed

# In the order in which repairs are made: a key must load before its meaning matters. A module has
# `check(case, view, differences)` for each engine, `check_model(case)` for what holds in all, or both.
MODULES = (
    *(source_flaws, tokenizer_kind, tokenizer_keys, loading, tokenizer, tokenizer_split, templates, packaging),
    *(early_stops, stops, markers, prefix, suffix, pooling, attention, rerank, infill, fidelity, sources),
)


class Diagnosis(NamedTuple):
    case: Case
    engines: tuple[str, ...]
    """The chosen ones."""
    findings: tuple[Finding, ...]
    """The most severe first."""
    skipped: tuple[Skipped, ...]
    repairs: tuple[tuple[Edit, ...], ...]
    """The edits of each fixable finding, in the order in which to make them."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def diagnose(case: Case, chosen: Sequence[str]) -> Diagnosis:
    groups: dict[object, tuple[Fault, list[str]]] = {}
    skipped: dict[Skipped, None] = {}
    for engine, result in _results_for_each_template(case, chosen):
        if isinstance(result, Skipped):
            skipped.update({result: None} if engine in (None, *chosen) else {})
        elif engine in (None, *chosen) or not result.only_if_chosen:
            fault = _within_bounds(tokenizer_split.for_all_builds(result, case, chosen), case, engine)
            identity = (fault.rule, fault.topic, fault.summary, fault.severity, fault.cure, fault.shown_edits)
            groups.setdefault(identity, (fault, []))[1].extend(filter(None, [engine]))
    findings = [_finding(fault, _chosen_first(engines, chosen), chosen) for fault, engines in groups.values()]
    fixable = [fault for (fault, _), found in zip(groups.values(), findings, strict=True) if found.fixable]
    rules = [fault.rule for fault in fixable]
    repairs = [fault.edits for fault in sorted(fixable, key=lambda each: (rules.index(each.rule), not each.goes_first))]
    findings.sort(key=lambda finding: finding.rank)
    return Diagnosis(case, tuple(chosen), tuple(findings), tuple(skipped), tuple(repairs))


def _results_for_each_template(case: Case, chosen: Sequence[str]) -> Iterator[tuple[str | None, Fault | Skipped]]:
    """A source's processor may have a chat template of its own. Each engine is held to those that it uses."""
    if case.facts.by_processor is None:
        yield from _results(case, chosen)
        return
    loaders = {name: case.view(name).template_loaders for name in PROFILES}
    for engine, result in _results(case, chosen):
        if engine is None or "tokenizer" in loaders[engine]:
            yield engine, result
    for engine, result in _results(other := Case(case.facts.by_processor), chosen):
        if engine and "processor" in loaders[engine]:
            yield engine, templates.in_processor_file(other, result) if isinstance(result, Fault) else result


def _chosen_first(engines: list[str], chosen: Sequence[str]) -> list[str]:
    return sorted(dict.fromkeys(engines), key=lambda engine: engine not in chosen)


def _results(case: Case, chosen: Sequence[str]) -> Iterator[tuple[str | None, Fault | Skipped]]:
    """Each result with its engine, or None where it holds for any."""
    if case.other_task:
        yield None, Skipped("all", not_handled(case.other_task))
        return
    if not len(case.vocabulary):
        yield from ((None, fault) for fault in tokenizer_keys.check_model(case))
        return
    # Nobody runs a GGUF embedder in an engine for source folders without saying so.
    others = (p.name for p in PROFILES.values() if not p.only_if_chosen and (case.generates or not p.runs_sources))
    views = [case.view(name) for name in dict.fromkeys([*chosen, *others])]
    for view in views:
        yield from ((view.name, fault) for fault in (tokenizer_kind.check_refused(case) if view.is_refused else ()))
        reasons = (view.unknown, *map(view.applied.unknown.get, FIELDS[case.kind]))
        yield from ((view.name, Skipped(view.name, reason)) for reason in reasons if reason)
    compared = [(view, compare(case.needed, view.applied)) for view in views if not view.unknown]
    for module in MODULES:
        for view, differences in compared if hasattr(module, "check") else ():
            yield from ((view.name, result) for result in module.check(case, view, differences))
        if hasattr(module, "check_model"):
            yield from ((None, result) for result in module.check_model(case))


def _within_bounds(fault: Fault, case: Case, engine: str | None) -> Fault:
    """Take away edits that there is no file for, or that would undo the user's word."""
    if case.facts.predicted and engine and not PROFILES[engine].runs_sources:
        fault = _after_conversion(fault)
    pinned = {edit.key: edit.value for edit in case.facts.overrides}
    if any(pinned.get(edit.key, edit.value) != edit.value for edit in fault.edits):
        return replace(fault, edits=(), cure=f"--set rules out the repair: {fault.shown_edits}")
    return fault


def _after_conversion(fault: Fault) -> Fault:
    """A fault of the GGUF that a source would give. Few of those can be cured in the source."""
    if fault.rule is stops.STOP_MISSING:
        return replace(fault, summary=f"once converted, {fault.summary}")
    if fault.rule in templates.RULES:
        return fault
    cure = FIX_THE_GGUF if fault.edits else fault.cure.replace("`endmark ", "`")
    severity = "warning" if fault.severity == "error" else fault.severity
    return replace(
        fault, summary=f"once converted, {fault.summary}", edits=(), cure=cure and f"then: {cure}", severity=severity
    )


def _finding(fault: Fault, engines: list[str], chosen: Sequence[str]) -> Finding:
    if engines and engines[0] not in chosen:
        cure = f"{fault.shown_edits}, by: `endmark fix --engine {engines[0]}`" if fault.edits else fault.cure
        fault = replace(fault, edits=(), cure=cure, severity="warning" if fault.severity == "error" else fault.severity)
    summary = f"{fault.summary} in {listed(engines)}" if engines else fault.summary
    return replace(fault, summary=summary).finding(engines or chosen)
