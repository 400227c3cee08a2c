"""Repairs a model, and undoes a repair."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from endmark.api.checking import report_of
from endmark.api.repairs import Repair
from endmark.errors import InPlaceRefused, ModelError, OllamaBlob, UsageError
from endmark.profiles.registry import DEFAULT, checked_engines, engines_for
from endmark.read.gguf.metadata import NewTensor
from endmark.read.locate.location import LocalPart, Location, has_beside
from endmark.read.locate.names import find_one
from endmark.read.locate.ollama_model import OllamaModel
from endmark.read.models import Loader, Name
from endmark.read.overrides import Overrides
from endmark.read.reading import PackagingEdit, Reading
from endmark.read.source.files import Folder
from endmark.read.wishes import Wishes
from endmark.repair.copy import Progress
from endmark.repair.modelfile import losses
from endmark.repair.output import output_paths, write_output
from endmark.repair.plan import Plan, plan_repair
from endmark.resolve.case import Case
from endmark.text import shell_command


def fix(
    model: Name,
    *,
    output: Name | None = None,
    in_place: bool = False,
    source: Name | None = None,
    engines: Iterable[str] = (),
    overrides: Overrides | None = None,
    revision: str | None = None,
    template: Name | None = None,
    lenient: bool = False,
    from_model: Name | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Repair:
    """Plan the edits that make `engines` right, and make them in `output` or in place. With neither, a dry run.

    `template` is a Jinja file or the word `source`, and `lenient` puts a prelude before a strict template.
    `from_model` is another file of the same model, whose tokenizer keys are taken.
    """
    if in_place and output is not None:
        raise UsageError("choose one of -o and --in-place")
    chosen = checked_engines(engines)
    location = find_one(os.fspath(model), revision)
    loader = Loader([model], source, overrides, revision, Wishes(template, lenient, from_model, force))
    if not isinstance(location, Location):
        from endmark.api.folders import fix_folder, fix_folder_in_place

        if in_place:
            return fix_folder_in_place(location, loader, chosen)
        return fix_folder(location, loader, chosen, None if output is None else Path(output), force, progress)
    if output is None:
        return fix_found(location, loader, chosen, in_place, progress)
    paths = output_paths(location, Path(output), force)
    if not location.missing:
        location = replace(location, parts=tuple(part.fetched() for part in location.parts))
    loaded = loader.load(location)
    plan = _plan(loaded.reading, chosen)
    if location.ollama:
        loaded = loaded._replace(location=replace(location, ollama=_repackaged(location.ollama, plan)))
    write_output(loaded, plan.edits, paths, force, progress)
    notes = []
    if len(location.parts) > 1:
        notes.append(f"Its other parts are beside it, up to {paths[len(location.parts) - 1].name}.")
    if location.ollama:
        notes += [f"To use it: ollama create NAME -f {shell_command([str(paths[-1])])}", *losses(location.ollama)]
    return _repair(location, plan, paths[0], notes)


def fix_found(
    location: Location, loader: Loader, chosen: tuple[str, ...], in_place: bool, progress: Progress | None
) -> Repair:
    """A dry run, or a repair in place."""
    if not in_place:
        from endmark.api.launch_flags import launch_flags

        plan = _plan(reading := loader.load(location).reading, chosen)
        flags = launch_flags(plan.before.case, plan.after.case, plan.edits, engines_for(reading, chosen))
        return replace(_repair(location, plan, None, []), launch_flags={} if location.ollama else flags)
    from endmark.repair.in_place import locked

    path = _own_file(location)
    with locked(path) as file:
        notes = ["An interrupted repair was finished first."] if file.finish_interrupted(progress) else []
        loaded = loader.load(location)
        assert loaded.header is not None
        plan = _plan(loaded.reading, chosen)
        if any(isinstance(edit, NewTensor) for edit in plan.edits):
            plan = _plan(replace(loaded.reading, can_add_tensors=False), chosen)
            notes.append("The rest needs new tensors, which only a repair with -o can add.")
        if plan.edits and file.repair(loaded.header, plan.edits, progress) == "copied":
            cause = "could not make room in it" if file.is_unused else "cannot tell whether an engine is using it"
            notes.append(f"The system {cause}, so it was copied and renamed into place.")
    return _repair(location, plan, path, notes + file.notes)


def undo(model: Name, *, progress: Progress | None = None) -> None:
    """Give back a file or a source folder as it was before its first repair in place."""
    from endmark.api.folders import undo_folder
    from endmark.repair.in_place import locked

    if os.path.isdir(model) and has_beside(Path(model), "undo"):  # noqa: PTH112 - Path.is_dir raises on a bad name.
        return undo_folder(Path(model))
    if not isinstance(found := find_one(os.fspath(model), None), Location):
        if isinstance(found, Folder):
            return undo_folder(found.root)
        raise ModelError(f"{found.name}: nothing to undo: it has no undo record")
    with locked(_own_file(found)) as file:
        file.undo(progress)
    return None


def _plan(reading: Reading, chosen: tuple[str, ...]) -> Plan:
    return plan_repair(Case(reading), engines_for(reading, chosen))


def _repackaged(model: OllamaModel, plan: Plan) -> OllamaModel:
    for edit in (edit for edit in plan.edits if isinstance(edit, PackagingEdit)):
        stop, template = edit.kept(model.stop), "" if edit.drops_template else model.template
        model = model._replace(template=template, stop=stop, parameters={**model.parameters, "stop": list(stop)})
    return model


def _own_file(location: Location) -> Path:
    if location.ollama:
        raise OllamaBlob(location.name)
    if not isinstance(location.parts[0], LocalPart):
        raise InPlaceRefused(f"{location.name} is not a file on this machine")
    return location.parts[0].path


def _repair(location: Location, plan: Plan, output: Path | None, notes: list[str]) -> Repair:
    before, after = plan.before.case, plan.after.case
    lost = set(before.view(DEFAULT).applied.stop) - set(after.view(DEFAULT).applied.stop)
    if before.generates and lost:
        ends = "no longer ends" if output else "would no longer end"
        notes = [*notes, f"Generation {ends} on {before.vocabulary.describe_all(sorted(lost))}."]
    return Repair(
        edits=tuple(edit.shown for edit in plan.edits),
        before=report_of(location.name, plan.before),
        after=report_of(str(output or location.name), plan.after),
        output=output,
        notes=tuple(notes),
        engines=plan.after.engines,
    )
