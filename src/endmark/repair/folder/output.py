"""Writes a repaired copy of a source folder, which appears complete or not at all."""

import os
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from endmark.errors import UsageError, WriteError, reason
from endmark.formats.hf.files import Files, Folder
from endmark.locate.location import Stream, has_repair_file, real
from endmark.repair.copy import Progress, copy_bytes, interrupted_output, require_space
from endmark.repair.folder.listing import Listing, is_read_by_loaders, list_copy
from endmark.repair.guards import is_in_hub_cache
from endmark.text import listed

Writer = Callable[[Stream, int, BinaryIO], None]
"""Takes a stream of a GGUF and its size, and writes the repaired GGUF to the output."""


def refuse_target(files: Files, target: Path, force: bool) -> None:
    if isinstance(files, Folder) and real(target).is_relative_to(real(files.root)):
        raise UsageError(f"{target} is the model's own folder, or in it; -o needs another, or use --in-place")
    if is_in_hub_cache(target):
        raise WriteError(f"{target} is in the hub's cache, which names its files by their hashes")
    if os.path.lexists(target) and not target.is_dir():
        raise WriteError(f"{target}: not a folder; for a source model, -o takes the new folder's name")
    if target.is_dir() and any(target.iterdir()) and not force:
        raise WriteError(f"{target}: the folder is not empty; --force overwrites files in it")
    if target.is_dir() and has_repair_file(target, "journal"):
        raise interrupted_output(target)


def write_folder(
    files: Files,
    contents: Mapping[str, bytes | None],
    writers: Mapping[Path, Writer],
    target: Path,
    progress: Progress | None,
) -> list[str]:
    """Copy `files` to `target`, with `contents` replacing or removing some. Returns notes on what was not copied.

    Weights are never hard-linked, because training on the copy must not change the originals.
    """
    target = real(target)
    partial = target.with_name(f".endmark-{os.urandom(4).hex()}.partial")
    listing = list_copy(files, target)
    kept = [name for name in listing.files if name not in contents]
    new = {name: content for name, content in contents.items() if content is not None}
    for name in new:
        parents = map(str, reversed(PurePosixPath(name).parents))
        listing.folders |= {each: None for each in parents if each not in listing.folders and each not in listing.links}
    try:
        refuse_conflicting_files(target, listing.folders, {*kept, *new, *listing.links})
        originals = {name: path for name in kept if (path := files.path(name))}
        if unreached := sorted(writers.keys() - set(map(real, originals.values()))):
            raise WriteError(
                f"{unreached[0]} needs a repair, but lies in a folder that a copy to {target} leaves out; "
                "name another output folder, or name the source's config.json to repair the source alone"
            )
        require_space(target, sum(path.stat().st_size for path in originals.values()))
        for name, origin in listing.folders.items():
            (partial / name).mkdir(0o700 if origin else 0o777)
            _take_permissions(partial / name, origin, at_least=0o700)
        for name, origin in originals.items():
            like = origin if isinstance(files, Folder) else None
            with origin.open("rb", buffering=0) as original, _create(partial / name, like) as output:
                if write := writers.get(real(origin)):
                    write(original, origin.stat().st_size, output)
                else:
                    copy_bytes(original, 0, origin.stat().st_size, output, progress)
        for name, destination in listing.links.items():
            (partial / name).symlink_to(destination, target_is_directory=True)
        for name, content in new.items():
            if not real((partial / name).parent).is_relative_to(partial):
                raise WriteError(
                    f"{files.name}: {PurePosixPath(name).parent} is a link to a folder that holds the model"
                )
            like = files.path(name) or files.path("tokenizer_config.json") if isinstance(files, Folder) else None
            with _create(partial / name, like) as output:
                output.write(content)
        if target.exists():
            _merge(partial, target, listing, [*originals, *new])
        else:
            partial.rename(target)
    except OSError as error:
        raise WriteError(f"{target}: cannot write: {reason(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return _notes(files, listing)


def _notes(files: Files, listing: Listing) -> list[str]:
    cause = "dangling links or special files" if isinstance(files, Folder) else "weights in other formats"
    named = {f"Not copied ({cause})": listing.left_out, "Kept as links to a parent folder": listing.links_out}
    return [f"{heading}: {listed(names)}." for heading, names in named.items() if names]


def _create(path: Path, like: Path | None) -> BinaryIO:
    path.unlink(missing_ok=True)
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if like else 0o666))  # noqa: SIM115
    _take_permissions(path, like, at_least=0)
    return file


def _take_permissions(path: Path, like: Path | None, at_least: int) -> None:
    """Copy the group and the mode, so that nobody can read the copy who could not read the original."""
    if like is None or sys.platform == "win32":
        return
    status = like.stat()
    with suppress(PermissionError):
        os.chown(path, -1, status.st_gid)
    mode = status.st_mode & 0o777
    if path.stat().st_gid != status.st_gid:
        mode &= 0o707 | (mode & 0o007) << 3  # Another group gets no more than everyone.
    with suppress(PermissionError):  # A file system without modes.
        path.chmod(mode | at_least)


def refuse_conflicting_files(target: Path, folders: Collection[str], names: Collection[str]) -> None:
    """Refuse a target whose existing files would get in the way, or would be loaded as part of the new model.

    With --force, any file in the target that is not among `names` stays there.
    """
    existing = [name for name in {*folders, "additional_chat_templates"} if (target / name).is_dir()]
    held = (str(PurePosixPath(folder, path.name)) for folder in existing for path in (target / folder).iterdir())
    if stale := sorted(name for name in held if name not in names and is_read_by_loaders(name)):
        raise WriteError(
            f"{target}: {listed(stale)} {'is' if len(stale) == 1 else 'are'} not part of this model, but would be "
            "loaded with it; remove that, or name another folder"
        )
    for name in folders:
        if not real(target / name).is_relative_to(real(target)):
            raise WriteError(f"{target / name} is a link to a folder elsewhere")
        if os.path.lexists(target / name) and not (target / name).is_dir():
            raise WriteError(f"{target / name} is in the way of a folder")
    for name in names:
        if (target / name).is_dir() and not (target / name).is_symlink():
            raise WriteError(f"{target / name} is a folder, and in the way of a file or a link")


def _merge(partial: Path, target: Path, listing: Listing, written: list[str]) -> None:
    for name in listing.folders:
        if (target / name).is_dir():
            _keep_private(partial / name, target / name)
        else:
            (target / name).mkdir(0o700)
            _take_permissions(target / name, partial / name, at_least=0o700)
    # A file that was reached by two names has moved with the first.
    for name in (*written, *listing.links):
        if os.path.lexists(partial / name):
            (partial / name).replace(target / name)


def _keep_private(staged: Path, existing: Path) -> None:
    """Close the new files to anyone who could not enter the original folder, as `existing` keeps its own mode."""
    ours, theirs = staged.stat(), existing.stat()
    if (ours.st_mode, ours.st_gid) == (theirs.st_mode, theirs.st_gid):
        return
    closed = (0 if ours.st_mode & stat.S_IXGRP else stat.S_IRWXG) | (0 if ours.st_mode & stat.S_IXOTH else stat.S_IRWXO)
    for path in staged.iterdir():
        if not path.is_symlink():
            with suppress(PermissionError):  # A file system without modes.
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~closed)
