"""Compares two models."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.header import load_failure
from endmark.checks.resolve import resolve
from endmark.checks.run import not_verified
from endmark.checks.template.rules import template_failure
from endmark.contract.compare import compare
from endmark.contract.diff import AspectChange, Behaviour, changes_between
from endmark.contract.values import AppliedContract, Origin, SplitTokens, contract_document
from endmark.engines.profile import UnknownTokenizer
from endmark.engines.registry import checked_engines, engines_for
from endmark.errors import UsageError
from endmark.formats.gguf.overrides import Overrides
from endmark.locate.loader import Loader, Name
from endmark.locate.location import Location
from endmark.locate.names import find_one
from endmark.text import excerpt


@dataclass(frozen=True, kw_only=True)
class Change:
    """One way in which an engine treats two models differently."""

    field: str
    """`prefix`, `suffix`, `pair`, `stop`, `eos`, `pooling`, `tokenizer`, `template`, `rerank` or `hyperparameters`."""
    a: Any
    """The first model's value as JSON output has it, or in words where it is no list of ids or single value."""
    b: Any
    message: str


def diff(
    a: Name,
    b: Name,
    *,
    engine: str | None = None,
    source: Name | None = None,
    overrides: Overrides | None = None,
    revision: str | None = None,
) -> list[Change]:
    """Find how two models differ in what `engine` does with them. `source` is for those that are GGUFs."""
    return diff_with_skipped(a, b, engine, source, overrides, revision)[0]


def diff_with_skipped(
    a: Name, b: Name, engine: str | None, source: Name | None, overrides: Overrides | None, revision: str | None
) -> tuple[list[Change], list[Skipped]]:
    """The changes, and the aspects that could not be compared."""
    chosen = checked_engines([engine] if engine else [])
    found = [find_one(os.fspath(name), revision) for name in (a, b)]
    for_folders, for_ggufs = Loader([a, b], None, overrides, revision), Loader([a, b], source, overrides, revision)
    models = [resolve((for_ggufs if isinstance(each, Location) else for_folders).load(each).loaded) for each in found]
    # By default, the engine for an Ollama model if there is one, or else for a GGUF, or else those for folders.
    engines = engines_for(min(models, key=lambda model: (model.manifest is None, model.is_hf_folder)), chosen)
    failures = {name: failure for name in engines if (failure := _why_not_comparable(models, name))}
    if len(failures) == len(engines):
        raise UsageError(f"{engines[0]} cannot compare them: {failures[engines[0]]}")
    changes: dict[str, Change] = {}
    skipped = [Skipped(name, f"nothing could be compared, because {why}") for name, why in failures.items()]
    for name in (name for name in engines if name not in failures):
        behaviours = [_behaviour(model, name) for model in models]
        values = [_json_values(behaviour.applied) for behaviour in behaviours]
        subjects = [
            f"{letter}, as it was trained," if each.is_reference else letter
            for letter, each in zip("AB", behaviours, strict=True)
        ]
        for change in (*_failures(models, name), *changes_between(*behaviours)):
            first, second = values[0].get(change.aspect, change.a), values[1].get(change.aspect, change.b)
            message = f"in {name}, {subjects[0]} {change.a}, and {subjects[1]} {change.b}"
            changes.setdefault(change.aspect, Change(field=change.field, a=first, b=second, message=message))
        # What the models need plays no part here, so only the engine's side can be unknown.
        own = [compare(model.needed, behaviour.applied) for model, behaviour in zip(models, behaviours, strict=True)]
        skipped += not_verified(own, of_engine_only=True)
    return list(changes.values()), skipped


def _why_not_comparable(models: list[ResolvedModel], engine: str) -> str | None:
    failures = [failure for model in models if (failure := model.view(engine).failure)]
    is_one_refused = len(failures) == 1 and isinstance(failures[0], UnknownTokenizer)
    return str(failures[0]) if failures and not is_one_refused else None


def _json_values(applied: AppliedContract) -> dict[str, Any]:
    prompt = f'"{excerpt(applied.prompt)}"' if applied.prompt else "none"
    return contract_document(applied.public()) | {"rerank.prompt": prompt}


def _failures(models: list[ResolvedModel], engine: str) -> Iterator[AspectChange]:
    """Nearly all that keeps a file from loading is among the tokenizer's keys, so that is the field for it."""
    causes = [load_failure(model, engine) for model in models]
    if causes[0] != causes[1]:
        yield AspectChange("tokenizer.loads", *(f"does not run ({cause})" if cause else "runs" for cause in causes))
    causes = [template_failure(model, model.compared_with(engine)) for model in models]
    if causes[0] != causes[1]:
        yield AspectChange("template.works", *(f"cannot chat ({cause})" if cause else "can chat" for cause in causes))


def _behaviour(model: ResolvedModel, engine: str) -> Behaviour:
    applied, needed = (comparison := model.compared_with(engine)).applied, model.needed
    if applied.origin is not Origin.CONVERTED_GGUF:
        return Behaviour.of(needed, applied, model.vocabulary)
    # A folder stands for a faultless conversion of it, in which the engine still finds its own further stop tokens.
    stop = sorted({*needed.stop, *applied.stop}.difference(comparison.tokens("stop", "text", "mid-turn")))
    # The first four have another type of value on the applied side, and no conversion can have the last.
    left_as_they_are: tuple[str, ...] = ("stop", "prefix.chat", "special_tokens", "infill", "pooling.prompt")
    if not (model.source and model.source.hyperparameters.is_known_type):
        left_as_they_are += ("hyperparameters",)  # It is unknown which of its keys count.
    meant = {
        name: known
        for name in needed.values
        if name not in left_as_they_are and (known := needed.known_or_assumed(name))
    }
    applied = applied.updated(
        {**meant, "stop": applied.stops._replace(ids=tuple(stop)), "special_tokens": SplitTokens()}
    )
    return Behaviour.of(needed, applied, model.vocabulary)._replace(is_reference=True)
