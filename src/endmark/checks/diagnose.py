"""Compares a model with every engine, runs the rules on the differences, and turns their faults into findings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from endmark.checks import attention, fidelity, infill, pooling, rerank, sources
from endmark.checks.bos_eos import prefix, suffix
from endmark.checks.findings import Finding, Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions import header_keys, source_files, tokenizer_keys, tokenizer_model
from endmark.checks.rule import FIX_THE_GGUF, Fault
from endmark.checks.stop import early, missing
from endmark.checks.template import ollama
from endmark.checks.template import rules as templates
from endmark.checks.tokenizer import pre_tokenizer, special_tokens
from endmark.checks.tokenizer import rules as tokenizer
from endmark.contract.compare import compare
from endmark.contract.values import FIELDS
from endmark.engines.registry import PROFILES
from endmark.formats.gguf.metadata import Edit
from endmark.formats.hf.tasks import not_handled
from endmark.text import listed

# In the order in which repairs are made: a key must load before its meaning matters. A module has
# `check(case, view, differences)` for each engine, `check_model(case)` for what holds in all, or both.
MODULES = (
    *(source_files, tokenizer_model, tokenizer_keys, header_keys, tokenizer, pre_tokenizer, templates, ollama),
    *(early, missing, special_tokens, prefix, suffix, pooling, attention, rerank, infill, fidelity, sources),
)


class Diagnosis(NamedTuple):
    model: ResolvedModel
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


def diagnose(model: ResolvedModel, chosen: Sequence[str]) -> Diagnosis:
    groups: dict[object, tuple[Fault, list[str]]] = {}
    skipped: dict[Skipped, None] = {}
    for engine, result in _results_for_each_template(model, chosen):
        if isinstance(result, Skipped):
            skipped.update({result: None} if engine in (None, *chosen) else {})
        elif engine in (None, *chosen) or not result.only_if_chosen:
            fault = _within_bounds(pre_tokenizer.for_all_builds(result, model, chosen), model, engine)
            identity = (fault.rule, fault.topic, fault.summary, fault.severity, fault.cure, fault.shown_edits)
            groups.setdefault(identity, (fault, []))[1].extend(filter(None, [engine]))
    findings = [_finding(fault, _chosen_first(engines, chosen), chosen) for fault, engines in groups.values()]
    fixable = [fault for (fault, _), found in zip(groups.values(), findings, strict=True) if found.fixable]
    rules = [fault.rule for fault in fixable]
    repairs = [fault.edits for fault in sorted(fixable, key=lambda each: (rules.index(each.rule), not each.goes_first))]
    findings.sort(key=lambda finding: finding.rank)
    return Diagnosis(model, tuple(chosen), tuple(findings), tuple(skipped), tuple(repairs))


def _results_for_each_template(
    model: ResolvedModel, chosen: Sequence[str]
) -> Iterator[tuple[str | None, Fault | Skipped]]:
    """A source's processor may have a chat template of its own. Each engine is held to those that it uses."""
    if model.facts.by_processor is None:
        yield from _results(model, chosen)
        return
    loaders = {name: model.view(name).template_loaders for name in PROFILES}
    for engine, result in _results(model, chosen):
        if engine is None or "tokenizer" in loaders[engine]:
            yield engine, result
    for engine, result in _results(other := ResolvedModel(model.facts.by_processor), chosen):
        if engine and "processor" in loaders[engine]:
            yield engine, templates.in_processor_file(other, result) if isinstance(result, Fault) else result


def _chosen_first(engines: list[str], chosen: Sequence[str]) -> list[str]:
    return sorted(dict.fromkeys(engines), key=lambda engine: engine not in chosen)


def _results(model: ResolvedModel, chosen: Sequence[str]) -> Iterator[tuple[str | None, Fault | Skipped]]:
    """Each result with its engine, or None where it holds for any."""
    if model.other_task:
        yield None, Skipped("all", not_handled(model.other_task))
        return
    if not len(model.vocabulary):
        yield from ((None, fault) for fault in tokenizer_keys.check_model(model))
        return
    # Nobody runs a GGUF embedder in an engine for source folders without saying so.
    others = (p.name for p in PROFILES.values() if not p.only_if_chosen and (model.generates or not p.runs_sources))
    views = [model.view(name) for name in dict.fromkeys([*chosen, *others])]
    for view in views:
        yield from ((view.name, fault) for fault in (tokenizer_model.check_refused(model) if view.is_refused else ()))
        reasons = (view.unknown, *map(view.applied.unknown.get, FIELDS[model.kind]))
        yield from ((view.name, Skipped(view.name, reason)) for reason in reasons if reason)
    compared = [(view, compare(model.needed, view.applied)) for view in views if not view.unknown]
    for module in MODULES:
        for view, differences in compared if hasattr(module, "check") else ():
            yield from ((view.name, result) for result in module.check(model, view, differences))
        if hasattr(module, "check_model"):
            yield from ((None, result) for result in module.check_model(model))


def _within_bounds(fault: Fault, model: ResolvedModel, engine: str | None) -> Fault:
    """Take away edits that there is no file for, or that would undo the user's word."""
    if model.facts.is_hf_folder and engine and not PROFILES[engine].runs_sources:
        fault = _after_conversion(fault)
    pinned = {edit.key: edit.value for edit in model.facts.overrides}
    if any(pinned.get(edit.key, edit.value) != edit.value for edit in fault.edits):
        return replace(fault, edits=(), cure=f"--set rules out the repair: {fault.shown_edits}")
    return fault


def _after_conversion(fault: Fault) -> Fault:
    """A fault of the GGUF that a source would give. Few of those can be cured in the source."""
    if fault.rule is missing.STOP_MISSING:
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
