"""The values that a model's own sizes rule out for a hyperparameter. llama.cpp refuses them, aborts or gives NaN."""

from collections.abc import Iterator
from typing import Any

from endmark.contract import hyperparameters as names
from endmark.formats.gguf.hyperparameter_keys import KEY_OF, stated
from endmark.formats.gguf.metadata import Metadata
from endmark.models.hyperparameters import ARCHITECTURES


def head_size(metadata: Metadata) -> int:
    width, heads, size = (
        metadata.integer(metadata.key(key)) or 0
        for key in ("embedding_length", "attention.head_count", "attention.key_length")
    )
    return size or (heads and width // heads)


def why_impossible(metadata: Metadata, name: str, value: Any) -> str | None:
    architecture = ARCHITECTURES.get(metadata.architecture)
    if value is None or architecture is None or not metadata.has_sizes:
        return None
    if name in (names.CONTEXT, names.ROPE_BASE, names.LOCAL_ROPE_BASE) and not value > 0:
        return "it must be above 0"
    if name == names.ROPE_DIMENSIONS:
        size = head_size(metadata)
        if value > size or (value != size and architecture.rotates_whole_heads):
            return f"the model's heads have {size} dimensions"
    if name == names.EXPERTS_USED:
        count = metadata.integer(metadata.key("expert_count")) or 0
        if not min(count, 1) <= value <= count:
            return f"the model has {count} experts"
    return None


def impossible_keys(metadata: Metadata) -> Iterator[tuple[str, str]]:
    """Each hyperparameter whose key has such a value, with that in words."""
    for name, key in KEY_OF.items():
        if cause := why_impossible(metadata, name, value := stated(metadata, key)):
            yield name, f"{metadata.key(key)} is {names.spelled(value)}, but {cause}"
