"""Works out what a model needs, from all the evidence."""

from collections.abc import Iterable
from dataclasses import fields, replace
from importlib import import_module
from types import ModuleType

from endmark.checks.added_tokens import resolve_added_ids
from endmark.checks.identified import IdentifiedModel
from endmark.checks.kind import resolve_kind
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import StopTokens, resolve_stops
from endmark.checks.tokenizer.needed import source_tokenizer_mismatch
from endmark.checks.untrained.needed import is_meant_for_chat, may_be_a_fine_tune, untrained_end
from endmark.contract.aspects import ASPECTS
from endmark.contract.values import GENERATORS, Evidence, NeededContract
from endmark.formats.gguf.metadata import Patch
from endmark.formats.loaded_model import LoadedModel


def aspect_modules() -> dict[str, ModuleType]:
    """The module of each group of aspects, in the order of the table."""
    modules = {aspect.group: import_module(f"endmark.checks.{aspect.group}") for aspect in ASPECTS}
    return {
        group: import_module(f"{module.__name__}.rules") if hasattr(module, "__path__") else module
        for group, module in modules.items()
    }


def resolve(loaded: LoadedModel) -> ResolvedModel:
    model = (
        loaded if isinstance(loaded, IdentifiedModel) else _without_unfitting_source(IdentifiedModel(**vars(loaded)))
    )
    kind, kind_evidence = resolve_kind(model)
    prefix = resolve_added_ids(model, kind, "prefix")
    stops = resolve_stops(model, kind == "chat", prefix.tokens) if kind in GENERATORS else StopTokens()
    untrained = untrained_end(model, stops) if kind == "chat" else None
    if untrained and not is_meant_for_chat(model, stops, untrained.token) and not may_be_a_fine_tune(model):
        said = "was never trained, so the chat template only comes with a base model"
        kind, kind_evidence = "base", Evidence("weights", model.vocabulary.describe(untrained.token), said)
        prefix = resolve_added_ids(model, kind, "prefix")
        stops = resolve_stops(model, False, prefix.tokens)._replace(shipped_turns=stops.turns)
    resolved = ResolvedModel(
        **{each.name: getattr(model, each.name) for each in fields(IdentifiedModel)},
        kind=kind,
        kind_evidence=kind_evidence,
        prefix=prefix,
        suffix=resolve_added_ids(model, kind, "suffix"),
        stops=stops,
        untrained=untrained,
        source_tokenizer_mismatch=source_tokenizer_mismatch(model),
        needed=NeededContract(kind=kind),
    )
    values = {name: value for module in aspect_modules().values() for name, value in module.needed(resolved).items()}
    return replace(resolved, needed=NeededContract(values, kind=kind))


def as_chat_model(model: ResolvedModel) -> ResolvedModel:
    """A base model that ships a chat template, for whoever trains or prompts it with that template."""
    if model.kind != "base" or not model.untrained:
        return model
    as_chat = resolve(replace(model.patched(()), output_table=None))
    return replace(as_chat, untrained=model.untrained, output_table=model.output_table)


def resolve_patched(model: ResolvedModel, patches: Iterable[Patch]) -> ResolvedModel:
    return resolve(model.patched(patches))


def _without_unfitting_source(model: IdentifiedModel) -> IdentifiedModel:
    """Source files that only lie beside a GGUF never change its kind, and are ignored if they would."""
    if model.source is None or model.has_named_source or not (declared := model.source.declared):
        return model
    alone = replace(model, matched_source=None)
    if declared[0] == (kind := resolve_kind(alone)[0]):
        return model
    cause = f"they describe a model of the kind {declared[0]}, and the GGUF is of the kind {kind}"
    ignored = f"{cause}; name them with --source if they are its own"
    return replace(alone, ignored_source=ignored, has_adjacent_embedder_files=True)
