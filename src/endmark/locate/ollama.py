"""Finds a model by name in Ollama's stores (see `manifest/paths.go` and `server/images.go` in Ollama)."""

import re
from pathlib import Path

from endmark.errors import ModelError, SourceError, reason
from endmark.formats.hf.files import Folder
from endmark.formats.ollama.manifest import read_manifest
from endmark.locate.location import LocalPart, Location
from endmark.locate.ollama_stores import stores

PREFIX = "ollama:"
_TREES = ("manifests-v2", "manifests")
_DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
_NAME_PART = re.compile(r"\w[\w.:-]*")


def _manifests() -> dict[str, tuple[Path, Path]]:
    """The store and the manifest of each model, by its shortest name.

    If an earlier store has a model of that name, the manifest's path is the key instead.
    """
    found: dict[str, tuple[Path, Path]] = {}
    for store in stores():
        held: dict[str, Path] = {}
        for manifest in (path for tree in _TREES for path in _manifest_files(store / tree)):
            host, namespace, model, tag = manifest.parts[-4:]
            held.setdefault(_short_name([host, namespace, model], tag), manifest)
        found |= {str(manifest) if name in found else name: (store, manifest) for name, manifest in held.items()}
    return found


def _manifest_files(tree: Path) -> list[Path]:
    try:
        return sorted(path for path in tree.glob("*/*/*/*") if _NAME_PART.fullmatch(path.name) and not path.is_dir())
    except OSError:
        return []


def _short_name(parts: list[str], tag: str) -> str:
    if len(parts) == 3 and parts[0] in _DEFAULT_HOSTS:
        parts = parts[1:]
    if len(parts) == 2 and parts[0] == "library":
        parts = parts[1:]
    return f"{'/'.join(parts)}:{tag}"


def installed_names() -> list[str]:
    return [PREFIX + name for name in _manifests()]


def ollama_location(name: str) -> Location:
    given = name.removeprefix(PREFIX)
    *folders, last = given.split("/")
    model, _, tag = last.partition(":")
    wanted = given.lower(), _short_name([*folders, model], tag or "latest").lower()
    found = next((entry for known, entry in _manifests().items() if known.lower() in wanted), None)
    if found is None:
        raise ModelError(f"{name}: no such model in {' or '.join(map(str, stores()))}; OLLAMA_MODELS names the store")
    store, manifest = found
    try:
        settings, blobs = read_manifest(Folder(store), manifest.relative_to(store).as_posix())
    except SourceError as error:
        raise ModelError(f"{name}: {error}") from error
    except OSError as error:
        raise ModelError(f"{name}: {error.filename}: {reason(error)}") from error
    return Location(name, tuple(map(LocalPart, blobs)), ollama=settings)
