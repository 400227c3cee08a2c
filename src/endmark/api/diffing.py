"""Compares two models."""

import os
from dataclasses import dataclass, replace
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.contract.diff import Side, changes_between
from endmark.contract.values import contract_document, plain
from endmark.engines.registry import PROFILES, checked_engines, engines_for
from endmark.errors import UsageError
from endmark.formats.gguf.overrides import Overrides
from endmark.locate.loader import Loader, Name
from endmark.locate.location import Location
from endmark.locate.names import find_one


@dataclass(frozen=True, kw_only=True)
class Change:
    """One way in which an engine treats two models differently."""

    field: str
    """`prefix`, `suffix`, `pair`, `stop`, `eos`, `pooling`, `tokenizer` or `template`."""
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
    chosen = checked_engines([engine] if engine else [])
    found = [find_one(os.fspath(name), revision) for name in (a, b)]
    plain_loader, loader = Loader([a, b], None, overrides, revision), Loader([a, b], source, overrides, revision)
    cases = [
        ResolvedModel((loader if isinstance(each, Location) else plain_loader).load(each).loaded) for each in found
    ]
    # By default, what runs an Ollama model if there is one, or else a GGUF, or else the folders.
    leading = min(cases, key=lambda resolved: (resolved.facts.packaging is None, resolved.facts.is_hf_folder))
    engines = engines_for(leading.facts, chosen)
    unknown = {name: reason for name in engines for resolved in cases if (reason := resolved.view(name).unknown)}
    if len(unknown) == len(engines):
        raise UsageError(f"{engines[0]} cannot compare them: {unknown[engines[0]]}")
    changes: dict[str, Change] = {}
    for name in (name for name in engines if name not in unknown):
        sides = [_side(resolved, name) for resolved in cases]
        values = [contract_document(side.applied) for side in sides]
        for aspect, *words in changes_between(*sides):
            first, second = (document.get(aspect, said) for document, said in zip(values, words, strict=True))
            field = "template" if aspect == "prompt" else aspect.partition(".")[0]
            message = f"in {name}, A's {field} is {words[0]}, and B's is {words[1]}"
            changes.setdefault(aspect, Change(field=field, a=first, b=second, message=message))
    return list(changes.values())


def _side(resolved: ResolvedModel, engine: str) -> Side:
    applied, needed = resolved.view(engine).applied, resolved.needed
    if not resolved.facts.is_hf_folder or PROFILES[engine].runs_sources:
        return Side.of(needed, applied, resolved.vocabulary)
    # A folder stands for a faultless conversion of it, in which the engine still finds its own further stops.
    faulty = resolved.differences(engine).tokens("stop", "text", "mid-turn")
    meant = replace(plain(needed), stop=tuple(sorted({*needed.stop, *applied.stop}.difference(faulty))))
    applied = replace(applied, **vars(meant), dense_layers=needed.dense_layers, splits=lambda _: False)
    return Side.of(needed, applied, resolved.vocabulary)._replace(is_authority=True)
