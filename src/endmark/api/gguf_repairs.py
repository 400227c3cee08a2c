"""Repairs one GGUF: to a copy, in place, or as a dry run."""

from dataclasses import replace
from pathlib import Path

from endmark.api.reports import Repair, report_of
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve
from endmark.engines.registry import DEFAULT
from endmark.errors import InPlaceRefused, OllamaBlob
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import NewTensor
from endmark.formats.loaded_model import GoTemplate, LoadedModel, ModelfilePatch
from endmark.formats.ollama.manifest import OllamaModel
from endmark.formats.ollama.template_writer import with_tokens
from endmark.locate.loader import Loader
from endmark.locate.location import LocalPart, Location
from endmark.repair.copy import Progress
from endmark.repair.gguf.output import output_paths, write_output
from endmark.repair.launch_flags import launch_flags, scoring_notes
from endmark.repair.modelfile import losses
from endmark.repair.plan import Plan, plan_repair
from endmark.text import shell_command


def fix_gguf_to(
    location: Location, loader: Loader, chosen: tuple[str, ...], output: Path, force: bool, progress: Progress | None
) -> Repair:
    paths = output_paths(location, output, force)
    if not location.missing:
        location = replace(location, parts=tuple(part.fetched() for part in location.parts))
    located = loader.load(location)
    plan = plan_gguf(located.loaded, chosen)
    if location.ollama:
        located = located._replace(location=replace(location, ollama=_with_modelfile_patches(location.ollama, plan)))
    write_output(located, plan.patches, paths, force, progress)
    notes = []
    if len(location.parts) > 1:
        notes.append(f"Its other parts are beside it, up to {paths[len(location.parts) - 1].name}.")
    if location.ollama:
        notes += [f"To use it: ollama create NAME -f {shell_command([str(paths[-1])])}", *losses(location.ollama)]
    return repair_of(location, plan, paths[0], notes)


def fix_gguf(
    location: Location, loader: Loader, chosen: tuple[str, ...], in_place: bool, progress: Progress | None
) -> Repair:
    """A dry run, or a repair in place."""
    if not in_place:
        plan = plan_gguf(loader.load(location).loaded, chosen)
        flags = launch_flags(plan.before.model, plan.after.model, plan.patches, plan.after.engines)
        return replace(repair_of(location, plan, None, []), launch_flags={} if location.ollama else flags)
    from endmark.repair.gguf.in_place import locked

    path = own_file(location)
    with locked(path) as file:
        notes = ["An interrupted repair was finished first."] if file.finish_interrupted(progress) else []
        located = loader.load(location)
        assert located.header is not None
        plan = plan_gguf(located.loaded, chosen)
        if any(isinstance(patch, NewTensor) for patch in plan.patches):
            plan = plan_gguf(replace(located.loaded, can_add_tensors=False), chosen)
            notes.append("The rest needs new tensors, which only a repair with -o can add.")
        if plan.patches and file.repair(located.header, plan.patches, progress) == "copied":
            cause = (
                "could not make room in the file for the longer header"
                if file.is_unused
                else "cannot tell whether an engine is using it"
            )
            notes.append(f"The system {cause}, so it was copied and renamed into place.")
    return repair_of(location, plan, path, notes + file.notes)


def plan_gguf(loaded: LoadedModel, chosen: tuple[str, ...]) -> Plan:
    return plan_repair(resolve(loaded), chosen)


def _with_modelfile_patches(model: OllamaModel, plan: Plan) -> OllamaModel:
    for patch in (patch for patch in plan.patches if isinstance(patch, ModelfilePatch)):
        template = _go_text(patch.template, plan.after.model) if patch.sets_template else model.template
        stop = patch.kept(model.stop)
        model = model._replace(template=template, stop=stop, parameters={**model.parameters, "stop": list(stop)})
    return model


def _go_text(template: GoTemplate | None, repaired: ResolvedModel) -> str:
    """Other patches may have changed the tokens since the template was chosen."""
    if template is None:
        return ""
    vocab = repaired.view(DEFAULT).llama_vocab
    ids = (vocab.ids.get(key) if vocab else repaired.metadata.token(key) for key in (keys.BOS, keys.EOS))
    bos, eos = (
        repaired.vocabulary.text(token) if token is not None and token in repaired.vocabulary else "" for token in ids
    )
    return with_tokens(template, bos, eos, adds_bos=bool(vocab and vocab.prefix))


def own_file(location: Location) -> Path:
    if location.ollama:
        raise OllamaBlob(location.name)
    if not isinstance(location.parts[0], LocalPart):
        raise InPlaceRefused(f"{location.name} is not a file on this machine")
    return location.parts[0].path


def repair_of(location: Location, plan: Plan, output: Path | None, notes: list[str]) -> Repair:
    before, after = plan.before.model, plan.after.model
    lost = set(before.view(DEFAULT).applied.stop) - set(after.view(DEFAULT).applied.stop)
    if before.generates and lost:
        stops = "no longer stops" if output else "would no longer stop"
        notes = [*notes, f"Generation {stops} on {before.vocabulary.describe_all(sorted(lost))}."]
    return Repair(
        edits=tuple(patch.shown for patch in plan.patches),
        before=report_of(location.name, plan.before),
        after=report_of(str(output or location.name), plan.after),
        output=output,
        notes=(*notes, *scoring_notes(after, plan.after.engines)),
        engines=plan.after.engines,
    )
