"""Lists what a complete copy of a model folder or a hub repository contains."""

import os
from collections import deque
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from endmark.errors import SourceError, reason
from endmark.formats.hf.files import Files, Folder
from endmark.formats.hf.modules import read_modules
from endmark.locate.hub import Repository
from endmark.locate.location import real
from endmark.text import excerpt

_SKIPPED_FOLDERS = (".git", ".cache")
# What transformers, vLLM, sentence-transformers or PEFT load from a model's folder if it is there.
_READ_BY_LOADERS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npz", "*.index.json"),
    *("config.json", "*_config.json", "config_sentence_transformers.json", "modules.json", "params.json"),
    *("tokenizer.*", "*.model", "tekken.json", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.json", "*.jinja"),
)
# A repository often has its weights in several formats. These are downloaded only if it has no safetensors.
_FOR_OTHER_RUNTIMES = (
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
    "*.onnx",
    "*.onnx_data",
    "openvino_*",
    "consolidated*.pth",
    "*.gguf",
)
_PICKLED_WEIGHTS = "pytorch_model*.bin*"


@dataclass
class Listing:
    """The folders, files and links to create. All names are relative to the copy."""

    folders: dict[str, Path | None] = field(default_factory=dict)
    """Each folder, with the original whose permissions it takes. Parents come first."""
    files: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @property
    def links_out(self) -> list[str]:
        """The links that lead out of the copy, to a folder that holds the model or the copy."""
        return [name for name, destination in self.links.items() if Path(destination).is_absolute()]


def is_read_by_loaders(name: str) -> bool:
    return any(fnmatch(PurePosixPath(name).name, pattern) for pattern in _READ_BY_LOADERS)


def list_copy(files: Files, target: Path) -> Listing:
    if isinstance(files, Repository):
        return _of_repository(files)
    assert isinstance(files, Folder)
    try:
        listing = _of_folder(files.root, target)
        _refuse_dangling_links(files, listing.left_out)
        return listing
    except OSError as error:
        raise SourceError(f"{files.name}: cannot read {error.filename}: {reason(error)}") from error


def _of_repository(repository: Repository) -> Listing:
    listing = Listing()
    with_safetensors = {PurePosixPath(name).parent for name in repository.files if name.endswith(".safetensors")}
    for name in sorted(repository.files):
        path = PurePosixPath(name)
        is_other_format = (path.parent in with_safetensors and fnmatch(path.name, _PICKLED_WEIGHTS)) or (
            with_safetensors and any(fnmatch(path.name, pattern) for pattern in _FOR_OTHER_RUNTIMES)
        )
        if is_other_format or path.is_absolute() or ".." in path.parts:
            listing.left_out.append(name)
        else:
            listing.files.append(name)
            listing.folders |= dict.fromkeys(map(str, reversed(path.parents)))
    return listing


def _of_folder(root: Path, target: Path) -> Listing:
    """A link to a file is copied as a file. A folder is copied once, and any other path to it becomes a link."""
    listing = Listing()
    copied: dict[Path, PurePosixPath] = {}
    # Real folders go to the front and links to the back, so that a folder keeps its own name.
    waiting = deque([PurePosixPath()])
    while waiting:
        name = waiting.popleft()
        origin = real(root / name)
        if origin in copied:
            listing.links[str(name)] = os.path.relpath(copied[origin], name.parent)
        elif copied and (real(root).is_relative_to(origin) or target.is_relative_to(origin)):
            listing.links[str(name)] = str(origin)  # It contains the model or the copy, so copying it would never end.
        else:
            copied[origin], listing.folders[str(name)] = name, origin
            for path in sorted((root / name).iterdir()):
                if not path.is_dir():
                    (listing.files if path.is_file() else listing.left_out).append(str(name / path.name))
                elif path.name not in _SKIPPED_FOLDERS:
                    (waiting.append if path.is_symlink() else waiting.appendleft)(name / path.name)
    return listing


def _refuse_dangling_links(folder: Folder, left_out: list[str]) -> None:
    """A dangling link to a log does no harm, but one to weights, settings, a module or the model's code does."""
    needed = {"additional_chat_templates", *(module.folder.partition("/")[0] for module in read_modules(folder))}
    for name in left_out:
        path, is_code = folder.root / name, name.endswith(".py") and "/" not in name
        if not path.exists() and (is_read_by_loaders(name) or is_code or name in needed):
            missing = excerpt(str(path.readlink()), 200)
            raise SourceError(f"{path} is a link to {missing}, which does not exist, so a copy would be incomplete")
