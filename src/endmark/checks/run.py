"""Compares a model with each engine, and runs every rule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from endmark.checks import retrieval_limits, sources
from endmark.checks.findings import Problem, Skipped
from endmark.checks.kind import unhandled_task
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions import conversion, header, saved_tokenizer, source_files, vocabulary
from endmark.checks.resolve import aspect_modules, resolve
from endmark.checks.untrained import rules as untrained
from endmark.contract.aspects import ASPECTS
from endmark.contract.compare import Comparison, compare
from endmark.contract.values import Origin
from endmark.engines.profile import EngineView
from endmark.engines.registry import PROFILES
from endmark.formats.hf.tasks import not_handled
from endmark.text import listed


class FoundProblem(NamedTuple):
    problem: Problem
    model: ResolvedModel
    """With the processor's chat template, if that is what shows the problem."""
    view: EngineView | None = None
    """None where the problem is the same in every engine."""


def run_checks(model: ResolvedModel, chosen: Sequence[str]) -> tuple[list[FoundProblem], list[Skipped]]:
    """The problems come in the order in which to repair them."""
    if task := unhandled_task(model):
        return [], [Skipped("all", not_handled(task))]
    if not len(model.vocabulary):
        return [FoundProblem(vocabulary.no_tokens(model), model)], []
    engines = list(dict.fromkeys([*chosen, *_other_engines(model, chosen)]))
    views = [model.view(name) for name in engines]
    # Nothing is said about a GGUF that cannot be made.
    refusal = conversion.refusal(model)
    unconverted = [view for view in views if refusal and view.applied.origin is Origin.CONVERTED_GGUF]
    views = [view for view in views if not any(view is each for each in unconverted)]
    if model.by_processor is None:
        compared = _compared(model, views)
        problems = list(_problems(model, compared))
    else:
        # Each engine is checked with the chat templates that it may use: the tokenizer's, the processor's or both.
        compared = _compared(model, [view for view in views if "tokenizer" in view.template_loaders])
        other = resolve(model.by_processor)
        again = _compared(other, [other.view(view.name) for view in views if "processor" in view.template_loaders])
        problems = [*_problems(model, compared), *(each for each in _problems(other, again) if each.view)]
        compared += again
    problems += (FoundProblem(refusal, model, view) for view in unconverted if refusal)
    of_chosen = [comparison for view, comparison in compared if view.name in chosen]
    failed = (view for view in views if view.name in chosen and view.failure)
    skipped = [Skipped(view.name, f"nothing could be verified, because {view.failure}") for view in failed]
    already_listed = {each.check for each in skipped}
    skipped += (each for each in not_verified(of_chosen) if each.check not in already_listed)
    skipped += (each for module in (sources, saved_tokenizer, untrained) for each in module.left_unchecked(model))
    return problems, skipped


def _other_engines(model: ResolvedModel, chosen: Sequence[str]) -> Iterator[str]:
    # Whoever names one release for a manifest has no use for the faults of the others.
    has_release = any(PROFILES[name].runs_manifests for name in chosen)
    for profile in PROFILES.values():
        # Nobody runs a GGUF embedder in an engine for Hugging Face folders without saying so.
        is_likely = model.generates or not profile.runs_hf_folders
        if is_likely and not profile.only_if_chosen and not (has_release and profile.runs_manifests):
            yield profile.name


def _compared(model: ResolvedModel, views: list[EngineView]) -> list[tuple[EngineView, Comparison]]:
    return [(view, compare(model.needed, view.applied)) for view in views]


def _problems(model: ResolvedModel, compared: list[tuple[EngineView, Comparison]]) -> Iterator[FoundProblem]:
    # A file must load before its meaning matters.
    for precondition in source_files, saved_tokenizer, vocabulary, untrained:
        yield from (FoundProblem(problem, model) for problem in precondition.check_model(model))
    explained: dict[str, set[str]] = defaultdict(set)

    def found(view: EngineView, problems: Iterator[Problem]) -> Iterator[FoundProblem]:
        for problem in problems:
            explained[view.name].update(problem.explains)
            yield FoundProblem(problem, model, view)

    for view, comparison in compared if not model.is_hf_folder else ():
        yield from found(view, source_files.check_source_of_gguf(model, comparison))
        yield from found(view, header.check_loading(model, view, comparison))
    for module in *aspect_modules().values(), retrieval_limits, sources:
        of_module: list[FoundProblem] = []
        for view, comparison in (each for each in compared if not each[0].failure):
            if view.llama_vocab and hasattr(module, "check_header"):
                rest = comparison.without(explained[view.name])
                of_module += found(view, module.check_header(model, rest, view.llama_vocab))
            if hasattr(module, "explain"):
                of_module += found(view, module.explain(model, comparison.without(explained[view.name])))
        # What is removed first may free a key for what is added.
        yield from sorted(of_module, key=lambda each: not (each.problem.edit and each.problem.edit.action == "remove"))
        if hasattr(module, "check_model"):
            yield from (FoundProblem(problem, model) for problem in module.check_model(model))


def not_verified(comparisons: list[Comparison], of_engine_only: bool = False) -> list[Skipped]:
    """One entry for each reason, with the aspects that it concerns. The lack of a source comes last."""
    labels: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for comparison in comparisons:
        lacks_source = {aspect for aspect, why in comparison.not_compared if why.check == "source"}
        for aspect, why in comparison.not_compared:
            # Where the source is lacking too, the engine's own reason is left out, so that the aspect is listed once.
            is_listed = (
                why is comparison.applied[aspect.name] if of_engine_only else why.check or aspect not in lacks_source
            )
            if is_listed:
                labels[why.check or comparison.engine, why.reason][aspect.label] = None
    return [
        Skipped(check, f"could not verify {listed(labels[check, reason], most=len(ASPECTS))}, because {reason}")
        for check, reason in sorted(labels, key=lambda each: each[0] == "source")
    ]
