"""Whether transformers can be the reference for a model here, and with which weights."""

from contextlib import suppress
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from endmark.checks.model import ResolvedModel
from endmark.errors import EndmarkError, EngineFailed
from endmark.formats.hf.source import Source
from endmark.locate.hub import Repository
from endmark.locate.hub_models import HubPart
from endmark.locate.loader import LocatedModel
from endmark.locate.location import LocalPart
from endmark.locate.tensors import Safetensors
from endmark.proof.outcome import Unobservable

# 32-bit weights, and the copies that are made as they load.
_BYTES_PER_WEIGHT = 6
_MOST_WEIGHTS_TO_DOWNLOAD = 2_000_000_000
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Reference(NamedTuple):
    model: Any
    has_the_files_weights: bool
    """Whether quantization cancels, since the weights are the GGUF's own."""


def single_file(model: LocatedModel) -> Path | None:
    """The GGUF, if it is on this machine and is not split, which transformers cannot load."""
    parts = model.location.parts if model.location else ()
    if len(parts) == 1 and isinstance(parts[0], HubPart):
        return parts[0].repository.cached(parts[0].file)
    return parts[0].path if len(parts) == 1 and isinstance(parts[0], LocalPart) else None


def require_transformers() -> None:
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        raise Unobservable("it needs transformers, which endmark's [reference] extra provides")


def language_reference(resolved: ResolvedModel, file: Path | None) -> Reference:
    """With the weights of the GGUF in `file` if transformers can load those, and otherwise with the source's."""
    source, failure = resolved.source, None
    assert source is not None
    if file:
        _require_memory(sum(prod(tensor.shape) for tensor in resolved.metadata.tensors.values()))
        from endmark.backends.reference_model import from_gguf

        try:
            return Reference(from_gguf(source, file, resolved.metadata), has_the_files_weights=True)
        except EngineFailed as error:
            failure = error
    try:
        require_source_weights(resolved)
        from endmark.backends.reference_model import from_source

        return Reference(from_source(source), has_the_files_weights=False)
    except (EngineFailed, Unobservable) as error:
        raise Unobservable(f"{failure}; and {error}" if failure else str(error)) from error


def require_source_weights(resolved: ResolvedModel) -> Source:
    source = resolved.source
    if source is None or source.adapter or resolved.source_is_relative:
        raise Unobservable("it needs the whole model with its own weights, and no adapter or relative")
    require_transformers()
    weights, count = Safetensors(source.files, source.folder), 0
    try:
        for name in weights.names:
            _require_memory(count := count + prod(weights.shape(name)))
    except EndmarkError as error:
        raise Unobservable(f"the source's weights cannot be read: {error}") from error
    if not count:
        raise Unobservable("the source has no weights in safetensors files")
    files = getattr(source.files, "repository", source.files)
    is_remote = isinstance(files, Repository) and not all(map(files.cached, weights.files))
    if is_remote and count > _MOST_WEIGHTS_TO_DOWNLOAD:
        raise Unobservable(f"it needs the source's {count / 1e9:.0f} billion weights; fetch them with `hf download`")
    return source


def _require_memory(weights: int) -> None:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    if (needed := weights * _BYTES_PER_WEIGHT) > free:
        raise Unobservable(
            f"transformers needs at least {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
        )
