"""Finds the GGUF files under a folder, and the folders in which other programs cache them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from endmark.errors import ModelError, SourceError, reason
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Files, Folder, read_json, read_text
from endmark.locate.location import LocalPart, Location, gguf_sets, part_names


def file_location(path: Path) -> Location:
    paths = [path.with_name(name) for name in part_names(path.name)]
    missing = next((str(part) for part in paths if len(paths) > 1 and not part.exists()), None)
    return Location(str(paths[0]), tuple(map(LocalPart, paths)), Folder(path.parent), missing=missing)


def walk(root: Path) -> Iterator[Location | tuple[str, ModelError]]:
    """Every GGUF under `root`, and every folder that cannot be listed. Links are followed, each folder once.

    A link to a folder above `root` is not followed, as it leads to models that the user did not name.
    """
    top = Path(os.path.realpath(root))
    seen = set(map(str, (top, *top.parents)))
    failures: list[OSError] = []
    for folder, children, files in os.walk(root, onerror=failures.append, followlinks=True):
        kept = []
        for child in sorted(children):
            if child != ".git" and (real := os.path.realpath(Path(folder, child))) not in seen:
                seen.add(real)
                kept.append(child)
        children[:] = kept
        yield from (file_location(Path(folder, name)) for name in gguf_sets(files))
    yield from ((error.filename, ModelError(f"{error.filename}: {reason(error)}")) for error in failures)


def cache_folders() -> list[Path]:
    """The model caches of huggingface_hub, llama.cpp and LM Studio that exist on this machine."""
    from huggingface_hub import constants

    home, environment = Path.home(), os.environ
    caches = {
        "darwin": home / "Library" / "Caches",
        "win32": Path(environment.get("LOCALAPPDATA", home)),
    }.get(sys.platform, Path(environment.get("XDG_CACHE_HOME") or home / ".cache"))
    folders = [
        Path(constants.HF_HUB_CACHE),
        Path(environment.get("LLAMA_CACHE") or caches / "llama.cpp"),
        *_lm_studio_folders(home),
    ]
    return list(filter(os.path.isdir, dict.fromkeys(folders)))


def _lm_studio_folders(home: Path) -> Iterator[Path]:
    """LM Studio's default model folders, and the `downloadsFolder` in its settings, which `lms import` uses."""
    homes = [home / ".lmstudio", home / ".cache" / "lm-studio"]
    with suppress(SourceError):
        if moved := (read_text(Folder(home), ".lmstudio-home-pointer") or "").strip():
            homes.append(Path(moved))
    application_data = {
        "darwin": home / "Library" / "Application Support",
        "win32": Path(os.environ.get("APPDATA") or home / "AppData" / "Roaming"),
    }.get(sys.platform, Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config"))
    yield from (folder / "models" for folder in homes)
    for folder in (*homes, application_data / "LM Studio"):
        with suppress(SourceError, RuntimeError):
            if chosen := read_json(Folder(folder), "settings.json")["downloadsFolder"].get(str, ""):
                yield Path(chosen).expanduser()


_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
# Folders that belong to the model above them: sentence-transformers' modules, and exports for other runtimes.
_COMPONENT_FOLDERS = re.compile(r"\d+_[A-Z]\w+|onnx|openvino|\.git|\.cache")


def naming_file(files: Files) -> str | None:
    """The config file whose path names a Hugging Face model beside GGUFs. None if there is no such model to check."""
    has_vocabulary = any(map(files.has, _VOCABULARIES))
    return next(filter(files.has, SOURCE_BESIDE_GGUFS), None) if has_vocabulary else None


def is_weights_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _WEIGHTS)


def nested_models(root: Path) -> list[str]:
    """The folders under `root` that hold a source model of their own, such as a trainer's checkpoints."""
    found = []
    for folder, children, names in os.walk(root):
        children[:] = sorted(child for child in children if not _COMPONENT_FOLDERS.fullmatch(child))
        has_model = (
            "tokenizer_config.json" in names or "generation_config.json" in names or any(map(is_weights_file, names))
        )
        if Path(folder) != root and has_model and not set(SOURCE_BESIDE_GGUFS).isdisjoint(names):
            found.append(Path(folder).relative_to(root).as_posix())
    return found
