"""Where a repair in place keeps its undo record, its journal and its scratch files: out of uploads.

A `target` is a model's file or a source folder, with no links in its path.
"""

import os
import stat
from pathlib import Path

# The only place but .git that the hub's client never uploads, at any depth.
_UNSENT = (".cache", "huggingface", "endmark")


def record_path(target: Path, role: str) -> Path:
    """The file of a role, such as `undo`, `journal` or `partial`: the one that exists, or the place for a new one."""
    folder, name = _folder_and_name(target, role)
    # The first release kept them all beside the model.
    return folder / name if os.path.lexists(folder / name) else _record_folder(folder) / name


def new_record_path(target: Path, role: str) -> Path:
    folder, name = _folder_and_name(target, role)
    return _record_folder(folder) / name


def record_folders(target: Path) -> list[Path]:
    """The folder for records, after those that lead to it. Empty where records must lie beside the model."""
    folder = folder_of(target)
    if _record_folder(folder) == folder:
        return []
    return [folder.joinpath(*_UNSENT[:depth]) for depth in range(1, len(_UNSENT) + 1)]


def folder_of(target: Path) -> Path:
    return target if os.path.isdir(target) else target.parent  # noqa: PTH112 - Path.is_dir raises on a bad name.


def _folder_and_name(target: Path, role: str) -> tuple[Path, str]:
    folder = folder_of(target)
    return folder, f".endmark-{role}" if folder is target else f"{target.name}.endmark-{role}"


def _record_folder(folder: Path) -> Path:
    path = folder
    try:
        device = folder.stat().st_dev
        for step in _UNSENT:
            status = (path / step).lstat()
            # Nothing is written through a link, and a scratch copy must be on the model's own file system.
            if not stat.S_ISDIR(status.st_mode) or status.st_dev != device:
                return folder
            path /= step
    except FileNotFoundError:
        return folder.joinpath(*_UNSENT) if os.access(path, os.W_OK) else folder
    except OSError:
        return folder
    return path
