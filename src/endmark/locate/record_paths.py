"""Where a repair in place keeps its undo record, its journal and its scratch file, so that they are never uploaded.

A `target` is a GGUF or a model folder, with no symbolic links in its path.
"""

import os
import stat
from pathlib import Path

# Apart from .git, huggingface_hub leaves only .cache/huggingface out of uploads, at any depth.
_RECORD_FOLDER = (".cache", "huggingface", "endmark")


def record_path(target: Path, role: str) -> Path:
    """The path of the `undo`, `journal` or `partial` file: where it exists, or else where a new one belongs."""
    folder, name = _folder_and_name(target, role)
    # A record may also lie beside the model, where a user or an earlier release has put it.
    return folder / name if os.path.lexists(folder / name) else _record_folder(folder) / name


def new_record_path(target: Path, role: str) -> Path:
    folder, name = _folder_and_name(target, role)
    return _record_folder(folder) / name


def record_folders(target: Path) -> list[Path]:
    """Each folder on the path to the records, outermost first. Empty if records must lie beside the model."""
    folder = folder_of(target)
    if _record_folder(folder) == folder:
        return []
    return [folder.joinpath(*_RECORD_FOLDER[:depth]) for depth in range(1, len(_RECORD_FOLDER) + 1)]


def folder_of(target: Path) -> Path:
    return target if os.path.isdir(target) else target.parent  # noqa: PTH112 - Path.is_dir raises on a bad name.


def _folder_and_name(target: Path, role: str) -> tuple[Path, str]:
    folder = folder_of(target)
    return folder, f".endmark-{role}" if folder is target else f"{target.name}.endmark-{role}"


def _record_folder(folder: Path) -> Path:
    path = folder
    try:
        device = folder.stat().st_dev
        for step in _RECORD_FOLDER:
            status = (path / step).lstat()
            # Nothing is written through a link, and a scratch copy must be on the model's own file system.
            if not stat.S_ISDIR(status.st_mode) or status.st_dev != device:
                return folder
            path /= step
    except FileNotFoundError:
        return folder.joinpath(*_RECORD_FOLDER) if os.access(path, os.W_OK) else folder
    except OSError:
        return folder
    return path
