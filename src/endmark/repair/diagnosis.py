"""Makes findings of what the rules found. A finding is fixable if a writer has patches for its edit. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from endmark.advice import Advice, Command
from endmark.checks.findings import Finding, Problem, Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.conversion import CONVERSION_REFUSED
from endmark.checks.run import FoundProblem, run_checks
from endmark.checks.stop.rules import STOP_MISSING
from endmark.checks.template.rules import OF_THE_TEMPLATE
from endmark.contract.values import Origin
from endmark.engines.llama_cpp.pre_tokenizers import pre_tokenizers
from endmark.engines.profile import EngineView
from endmark.engines.registry import APPS, engines_for
from endmark.formats.gguf import keys
from endmark.repair.gguf.patches import Patches, gguf_patches
from endmark.repair.patches import in_processor_file, patches_for
from endmark.text import listed

_FIX_THE_GGUF = "after converting, repair the GGUF with `fix --source`"
_OF_THE_FOLDER = (*OF_THE_TEMPLATE, CONVERSION_REFUSED)


class Diagnosis(NamedTuple):
    model: ResolvedModel
    engines: tuple[str, ...]
    """The chosen ones."""
    findings: tuple[Finding, ...]
    """The most severe first."""
    skipped: tuple[Skipped, ...]
    repairs: tuple[Patches, ...]
    """The patches of each fixable finding, in the order in which to apply them."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


def diagnose(model: ResolvedModel, names: Sequence[str]) -> Diagnosis:
    """`names` are engines or apps. With none, the engines that run such a model are chosen."""
    chosen = engines_for(model, tuple(names))
    found, skipped = run_checks(model, chosen)
    limits = {name: APPS[name].unchecked_for_chat for name in names if name in APPS and model.kind == "chat"}
    skipped += (Skipped(name, reason) for name, reason in limits.items() if reason)
    groups: dict[object, tuple[Problem, list[str]]] = {}
    for each in found:
        engine = each.view.name if each.view else None
        for problem in _with_patches(each, is_of_processor=each.model is not model):
            if engine in (None, *chosen) or not problem.only_if_chosen:
                problem = _without_forbidden_patches(problem, model, chosen)
                identity = (problem.rule, problem.topic, problem.summary, problem.severity, problem.finding().cure)
                groups.setdefault(identity, (problem, []))[1].extend(filter(None, [engine]))
    findings = [_finding(problem, engines, chosen) for problem, engines in groups.values()]
    fixable = [problem for (problem, _), finding in zip(groups.values(), findings, strict=True) if finding.fixable]
    # Within a rule, a new EOS comes first: every engine stops on it, so it may make the other patches needless.
    rules = [problem.rule for problem in fixable]
    fixable.sort(key=lambda each: (rules.index(each.rule), not (each.rule is STOP_MISSING and _sets_eos(each))))
    findings.sort(key=lambda finding: finding.rank)
    return Diagnosis(model, tuple(chosen), tuple(findings), tuple(skipped), tuple(each.patches for each in fixable))


def _sets_eos(problem: Problem) -> bool:
    return any(patch.key == keys.EOS for patch in problem.patches)


def _with_patches(found: FoundProblem, is_of_processor: bool) -> Iterator[Problem]:
    problem, model, view = found
    patches = patches_for(model, view, problem.edit) if view and problem.edit else problem.patches
    is_converted = view is not None and view.applied.origin is Origin.CONVERTED_GGUF
    fixable_later = bool(view and is_converted and problem.edit and gguf_patches(model, view, problem.edit))
    is_unfixable = not (patches or fixable_later) and problem.if_unfixable is not None
    for each in problem.if_unfixable or () if is_unfixable else (replace(problem, patches=patches),):
        if is_of_processor and model.source and each.rule in (*OF_THE_TEMPLATE, STOP_MISSING):
            file = model.source.chat_templates.processor_file
            evidence = f"{each.evidence} (with the processor's chat template, in {file})"
            each = replace(each, evidence=evidence, patches=in_processor_file(file, each.patches))
        yield _after_conversion(each, fixable_later) if is_converted and each.rule not in _OF_THE_FOLDER else each


def _after_conversion(problem: Problem, fixable_later: bool) -> Problem:
    """A problem of the GGUF that a folder would give. It is an error only if the folder can prevent it."""
    problem = replace(problem, summary=f"once converted, {problem.summary}")
    if problem.rule is STOP_MISSING:
        return replace(problem, advice=_FIX_THE_GGUF)
    advice = _FIX_THE_GGUF if fixable_later else Advice(problem.advice).as_hints()
    return replace(problem, advice=advice, severity="warning" if problem.severity == "error" else problem.severity)


def _without_forbidden_patches(problem: Problem, model: ResolvedModel, chosen: Sequence[str]) -> Problem:
    """Patches must not undo the user's `--set`, or make the file unloadable for another of the chosen engines."""
    if model.borrows_tokenizer and problem.patches:
        advice = f"save the tokenizer in the adapter's folder, so that `fix` can edit it: {problem.finding().cure}"
        return replace(problem, patches=(), advice=advice)
    set_by_user = {patch.key: patch.value for patch in model.overrides}
    for patch in problem.patches:
        if set_by_user.get(patch.key, patch.value) != patch.value:
            return replace(problem, patches=(), advice=f"--set rules out the repair: {problem.finding().cure}")
        if (
            patch.key == keys.PRE_TOKENIZER
            and patch.value
            and (view := _first_without(patch.value.data, model, chosen))
        ):
            return replace(
                problem, patches=(), advice=f'"{patch.value.data}" fits, but {view.name} does not know that name'
            )
    return problem


def _first_without(pre: str, model: ResolvedModel, chosen: Sequence[str]) -> EngineView | None:
    views = map(model.view, chosen)
    return next(
        (view for view in views if view.llama_vocab and pre not in pre_tokenizers(view.llama_vocab.build)), None
    )


def _finding(problem: Problem, engines: list[str], chosen: Sequence[str]) -> Finding:
    engines = sorted(dict.fromkeys(engines), key=lambda engine: engine not in chosen)
    if engines and engines[0] not in chosen:
        if problem.patches and not problem.is_requested:
            advice = Advice(f"{problem.finding().cure}; to make that edit: ", Command("fix", "--engine", engines[0]))
            problem = replace(problem, patches=(), advice=advice)
        problem = replace(problem, severity="warning" if problem.severity == "error" else problem.severity)
    summary = f"{problem.summary} in {listed(engines)}" if engines else problem.summary
    return replace(problem, summary=summary).finding(engines or chosen)
