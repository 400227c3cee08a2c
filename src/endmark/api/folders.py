"""Repairs a source model, and undoes that."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from endmark.api.gguf_repairs import fix_gguf, plan_gguf, repair_of
from endmark.api.reports import Repair, joined, report_of
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve
from endmark.engines.registry import engines_for
from endmark.errors import InPlaceRefused, NotAModel
from endmark.formats.hf.files import Files, Folder, read_bytes
from endmark.formats.hf.overlay import overlaid
from endmark.locate.loader import Loader
from endmark.locate.location import Location, real
from endmark.locate.names import Failure, Found
from endmark.repair.copy import Progress
from endmark.repair.folder.diff import unified_diff
from endmark.repair.folder.in_place import locked
from endmark.repair.folder.output import refuse_target, write_folder
from endmark.repair.folder.writer import new_contents
from endmark.repair.gguf.output import header_writer
from endmark.repair.gguf.patches import Patches
from endmark.repair.launch_flags import launch_flags, scoring_notes
from endmark.repair.plan import plan_repair

_Contents = dict[str, bytes | None]


def fix_folder(
    files: Files, loader: Loader, chosen: tuple[str, ...], output: Path | None, force: bool, progress: Progress | None
) -> Repair:
    """To a copy, or without `output` a dry run."""
    if output is not None:
        refuse_target(files, output, force)
    repair, contents = _planned(files, loader, chosen, is_dry=output is None)
    if output is None:
        return repair
    return _written(repair, output, write_folder(files, contents, {}, output, progress))


def fix_folder_and_ggufs(
    folder: Folder,
    found: list[Found | Failure],
    loader: Loader,
    chosen: tuple[str, ...],
    output: Path | None,
    in_place: bool,
    force: bool,
    progress: Progress | None,
) -> Repair:
    """A source model, and the GGUFs that lie in its folder, as one repair."""
    if failure := next((each for each in found if isinstance(each, tuple)), None):
        raise failure[1]
    ggufs = [each for each in found if isinstance(each, Location)]
    if output is not None:
        refuse_target(folder, output, force)
    first, contents = _planned(folder, loader.for_source_beside(), chosen, is_dry=False)
    repairs, models, writers = [first], [], {}
    # The repaired files are the evidence for a GGUF beside them. All are planned before anything is written.
    with overlaid(Folder(folder.root), contents) as repaired:
        for gguf in ggufs:
            with suppress(NotAModel):
                model = loader.load(
                    replace(gguf, neighbours=repaired) if gguf.neighbours == Folder(folder.root) else gguf
                )
                plan = plan_gguf(model.loaded, chosen)
                repairs.append(repair_of(gguf, plan, None, []))
                models.append(gguf)
                if output is not None and plan.patches:
                    writers[real(Path(gguf.name))] = header_writer(model, plan.patches, progress)
    if in_place:
        repairs = [fix_folder_in_place(folder, loader.for_source_beside(), chosen)]
        repairs += [fix_gguf(gguf, loader, chosen, in_place, progress) for gguf in models]
    name = str(folder.root)
    repair = Repair(
        edits=tuple(f"{each.before.model}: {edit}" for each in repairs for edit in each.edits),
        before=joined(name, folder.name, [each.before for each in repairs]),
        after=joined(name, folder.name, [each.after for each in repairs]),
        output=folder.root if in_place else None,
        notes=tuple(note for each in repairs for note in each.notes),
        diff=first.diff,
        engines=tuple(dict.fromkeys(engine for each in repairs for engine in each.engines)),
    )
    return _written(repair, output, write_folder(folder, contents, writers, output, progress)) if output else repair


def _written(repair: Repair, output: Path, notes: list[str]) -> Repair:
    return replace(repair, output=output, after=replace(repair.after, model=str(output)), notes=(*repair.notes, *notes))


def fix_folder_in_place(files: Files, loader: Loader, chosen: tuple[str, ...]) -> Repair:
    if not isinstance(files, Folder):
        raise InPlaceRefused(f"{files.name} is not a folder on this machine")
    with locked(files.root) as folder:
        folder.finish_interrupted()
        repair, contents = _planned(files, loader, chosen, is_dry=False)
        if contents:
            folder.repair(contents)
    return replace(repair, output=files.root, notes=(*repair.notes, *folder.notes))


def undo_folder(root: Path) -> None:
    with locked(root) as folder:
        folder.undo()


def _planned(files: Files, loader: Loader, chosen: tuple[str, ...], is_dry: bool) -> tuple[Repair, _Contents]:
    """The patched files are read again after each step, so that `after` is what the files really say."""
    model = resolve(loader.load(files).loaded)
    engines = engines_for(model, chosen)
    contents: _Contents = {}
    with ExitStack() as overlays:

        def patched(current: ResolvedModel, patches: Patches) -> ResolvedModel:
            if not (changed := new_contents(current, patches)):
                return current
            contents.update(changed)
            return resolve(loader.load(overlays.enter_context(overlaid(files, contents))).loaded)

        plan = plan_repair(model, chosen, patched)
        flags = launch_flags(model, plan.after.model, plan.patches, engines) if is_dry else {}
    contents = {name: new for name, new in contents.items() if new != read_bytes(files, name)}
    repair = Repair(
        edits=tuple(patch.shown for patch in plan.patches),
        before=report_of(files.name, plan.before),
        after=report_of(files.name, plan.after),
        engines=engines,
        diff="\n".join(unified_diff(files, contents)),
        launch_flags=flags,
        notes=tuple(scoring_notes(plan.after.model, engines)),
    )
    return repair, contents
