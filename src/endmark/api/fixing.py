"""Repairs a model, and undoes a repair."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from endmark.api.commands import flags_of
from endmark.api.gguf_repairs import fix_gguf, fix_gguf_to, own_file
from endmark.api.reports import Repair, left_alone
from endmark.checks.sources import source_not_checked
from endmark.engines.registry import checked_engines
from endmark.errors import ModelError, UsageError
from endmark.formats.gguf.overrides import Overrides
from endmark.formats.hf.files import Folder
from endmark.locate.fix_options import FixOptions
from endmark.locate.folders import walk
from endmark.locate.loader import Loader, Name
from endmark.locate.location import Location, has_repair_file, real
from endmark.locate.names import Found, find_one, find_with_source, only_one
from endmark.repair.copy import Progress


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
    chosen, name, target = checked_engines(engines), os.fspath(model), None if output is None else Path(output)
    beside, found = find_with_source(name, revision)
    loader = Loader([model], source, overrides, revision, FixOptions(template, lenient, from_model, force))
    skipped = left_alone(name)
    if isinstance(beside, Folder) and not (target and target.suffix.lower() == ".gguf"):
        from endmark.api.folders import fix_folder_and_ggufs

        repair = fix_folder_and_ggufs(beside, found, loader, chosen, target, in_place, force, progress)
    else:
        skipped += (source_not_checked(beside.name),) if beside else ()
        repair = fix_found(only_one(name, found), loader, chosen, target, in_place, force, progress)
    flags = flags_of(source, revision, chosen, overrides)
    before, after = (
        replace(report, skipped=tuple(dict.fromkeys((*report.skipped, *skipped))), _flags=flags)
        for report in (repair.before, repair.after)
    )
    return replace(repair, before=before, after=after)


def fix_found(
    found: Found,
    loader: Loader,
    chosen: tuple[str, ...],
    output: Path | None,
    in_place: bool,
    force: bool,
    progress: Progress | None,
) -> Repair:
    if isinstance(found, Location):
        if output is None:
            return fix_gguf(found, loader, chosen, in_place, progress)
        return fix_gguf_to(found, loader, chosen, output, force, progress)
    from endmark.api.folders import fix_folder, fix_folder_in_place

    if in_place:
        return fix_folder_in_place(found, loader, chosen)
    return fix_folder(found, loader, chosen, output, force, progress)


def undo(model: Name, *, progress: Progress | None = None) -> None:
    """Restore a file, or a folder with all that is in it, to what it was before its first repair in place."""
    for found in undoable(os.fspath(model)):
        undo_found(found, progress)


def undoable(name: str) -> list[Found]:
    """The model, or for a folder each model in it that has an undo record."""
    if not os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on a bad name.
        return [find_one(name, None)]
    ggufs = (
        each for each in walk(Path(name)) if isinstance(each, Location) and has_repair_file(Path(each.name), "undo")
    )
    found: list[Found] = list({real(Path(each.name)): each for each in ggufs}.values())
    found += [Folder(Path(name))] if has_repair_file(Path(name), "undo") else []
    if not found:
        raise ModelError(f"{name}: nothing to undo: no file in it has an undo record")
    return found


def undo_found(found: Found, progress: Progress | None) -> None:
    from endmark.api.folders import undo_folder
    from endmark.repair.gguf.in_place import locked

    if isinstance(found, Location):
        with locked(own_file(found)) as file:
            file.undo(progress)
    elif isinstance(found, Folder):
        undo_folder(found.root)
    else:
        raise ModelError(f"{found.name}: nothing to undo: it has no undo record")
