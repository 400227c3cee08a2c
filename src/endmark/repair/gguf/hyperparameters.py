"""The GGUF keys that give a hyperparameter its value. They are set and never removed, so that flags can do the same."""

from typing import Any

from endmark.contract import hyperparameters as names
from endmark.contract.hyperparameters import RopeScaling, is_same
from endmark.formats.gguf import hyperparameter_keys as keys
from endmark.formats.gguf.hyperparameter_keys import set_hyperparameter, stated
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.models.hyperparameters import ARCHITECTURES


def hyperparameter_patches(metadata: Metadata, name: str, value: Any) -> tuple[Patch, ...]:
    if name == names.ROPE_SCALING:
        settings = _scaling_settings(metadata, value)
    elif name == names.EXPERT_GATING:
        numbers = {function: number for number, function in keys.GATING_FUNCTIONS.items()}
        settings = {keys.KEY_OF[name]: numbers[value]} if value in numbers else {}
    elif name in keys.KEY_OF and not (name == names.CONTEXT and keys.POSITION_EMBEDDINGS in metadata.tensors):
        settings = {keys.KEY_OF[name]: 0 if value is None else value}
    else:
        return ()
    changed = {key: each for key, each in settings.items() if not is_same(stated(metadata, key), each)}
    return tuple(set_hyperparameter(metadata, key, each) for key, each in changed.items())


def _scaling_settings(metadata: Metadata, scaling: RopeScaling) -> dict[str, Any]:
    architecture = ARCHITECTURES.get(metadata.architecture)
    unit = architecture.mscale_unit if architecture else 0
    settings: dict[str, Any] = {keys.ORIGINAL_CONTEXT: scaling.original_context} if scaling.original_context else {}
    has_factor = any(stated(metadata, key) for key in (keys.SCALING_FACTOR, keys.OLD_SCALING_FACTOR))
    if scaling.kind != "none" or has_factor or stated(metadata, keys.SCALING_TYPE) not in (None, *keys.SCALING_TYPES):
        settings = {keys.SCALING_TYPE: scaling.kind, keys.SCALING_FACTOR: scaling.factor, **settings}
    # These are written only where they matter, or have a wrong value.
    for key, value, usual in (
        (keys.ATTENTION_FACTOR, scaling.attention_factor, 1),
        (keys.LOG_MULTIPLIER, scaling.mscale_all_dim * unit, 0),
    ):
        if value != usual or stated(metadata, key) is not None:
            settings[key] = value
    return settings
