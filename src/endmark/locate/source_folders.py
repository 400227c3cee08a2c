"""Source models that share a folder with GGUFs, or lie under another model's folder."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Files

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
# Folders that belong to the model above them: sentence-transformers' modules, and exports for other runtimes.
_PARTS = re.compile(r"\d+_[A-Z]\w+|onnx|openvino|\.git|\.cache")


def naming_file(files: Files) -> str | None:
    """The file by which to name a source model that lies beside GGUFs. None if there is none that can be checked."""
    has_vocabulary = any(map(files.has, _VOCABULARIES))
    return next(filter(files.has, SOURCE_BESIDE_GGUFS), None) if has_vocabulary else None


def is_weights_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _WEIGHTS)


def nested_models(root: Path) -> list[str]:
    """The folders under `root` that hold a source model of their own, such as a trainer's checkpoints."""
    found = []
    for folder, children, names in os.walk(root):
        children[:] = sorted(child for child in children if not _PARTS.fullmatch(child))
        has_model = (
            "tokenizer_config.json" in names or "generation_config.json" in names or any(map(is_weights_file, names))
        )
        if Path(folder) != root and has_model and not set(SOURCE_BESIDE_GGUFS).isdisjoint(names):
            found.append(Path(folder).relative_to(root).as_posix())
    return found
