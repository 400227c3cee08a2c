"""Tells what kind of thing a MODEL or source argument names."""

import stat
from pathlib import Path

from endmark.errors import EndmarkError, ModelError, SourceError, reason
from endmark.locate.hub import REPOSITORY, Repository
from endmark.source.files import Files, Folder


def locate_model(name: str, revision: str | None) -> Path | Files:
    """A GGUF file, or the files of a source model."""
    return _locate(name, revision, ModelError)


def locate_source(name: str, revision: str | None) -> Files:
    found = _locate(name, revision, SourceError)
    if isinstance(found, Path):
        raise SourceError(f"{name}: a source is a folder or a hub name, not a file")
    return found


def _locate(name: str, revision: str | None, failure: type[EndmarkError]) -> Path | Files:
    path = Path(name)
    try:
        if not name:
            raise failure("the name is empty")
        mode = path.stat().st_mode
    except FileNotFoundError as error:
        hub = REPOSITORY.fullmatch(name)
        if not hub or name.lower().endswith(".gguf") or path.parent.is_dir():
            raise failure(f"{name}: no such file or folder") from error
        return Repository(hub["repo"], hub["revision"] or revision, failure)
    except OSError as error:
        raise failure(f"{name}: {reason(error)}") from error
    if stat.S_ISDIR(mode):
        return Folder(path)
    if not stat.S_ISREG(mode):
        raise failure(f"{name}: not a regular file")
    return path
