"""Finds Hugging Face models that share a folder with GGUFs, or that lie in a subfolder of another model."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Files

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
