"""The GGUF keys of the hyperparameters. Each follows the architecture's name, as in `llama.rope.freq_base`."""

from array import array
from typing import Any

from endmark.contract import hyperparameters as names
from endmark.contract.hyperparameters import spelled
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.formats.gguf.values import Value, ValueType
from endmark.text import excerpt

KEY_OF = {
    names.CONTEXT: "context_length",
    names.ROPE_BASE: "rope.freq_base",
    names.LOCAL_ROPE_BASE: "rope.freq_base_swa",
    names.ROPE_DIMENSIONS: "rope.dimension_count",
    names.SLIDING_WINDOW: "attention.sliding_window",
    names.RMS_EPSILON: "attention.layer_norm_rms_epsilon",
    names.LAYER_NORM_EPSILON: "attention.layer_norm_epsilon",
    names.ATTENTION_SOFTCAP: "attn_logit_softcapping",
    names.FINAL_SOFTCAP: "final_logit_softcapping",
    names.EXPERTS_USED: "expert_used_count",
    names.EXPERT_GATING: "expert_gating_func",
    names.EXPERT_SCALE: "expert_weights_scale",
    names.EXPERT_NORM: "expert_weights_norm",
}
SCALING_TYPE = "rope.scaling.type"
SCALING_FACTOR = "rope.scaling.factor"
OLD_SCALING_FACTOR = "rope.scale_linear"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
ATTENTION_FACTOR = "rope.scaling.attn_factor"
LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
SCALING_KEYS = (SCALING_TYPE, SCALING_FACTOR, OLD_SCALING_FACTOR, ORIGINAL_CONTEXT, ATTENTION_FACTOR, LOG_MULTIPLIER)
SCALING_TYPES = ("none", "linear", "yarn", "longrope")
GATING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}

_COUNTS = (names.CONTEXT, names.ROPE_DIMENSIONS, names.SLIDING_WINDOW, names.EXPERTS_USED, names.EXPERT_GATING)
TYPES = {
    **dict.fromkeys((*KEY_OF.values(), *SCALING_KEYS), ValueType.FLOAT32),
    **dict.fromkeys((*map(KEY_OF.__getitem__, _COUNTS), ORIGINAL_CONTEXT), ValueType.UINT32),
    KEY_OF[names.EXPERT_NORM]: ValueType.BOOL,
    SCALING_TYPE: ValueType.STRING,
}
"""The only type with which llama.cpp loads each."""

ROPE_FACTOR_TENSORS = {"rope_freqs.weight": "llama3", "rope_factors_long.weight": "longrope"}
POSITION_EMBEDDINGS = "position_embd.weight"


def keys_of(name: str) -> tuple[str, ...]:
    return SCALING_KEYS if name == names.ROPE_SCALING else (KEY_OF[name],) if name in KEY_OF else ()


def parsed(key: str, text: str) -> Any:
    """The value that a text gives the key, or None if the key's type cannot hold it."""
    if TYPES[key] is ValueType.STRING:
        return text if text in SCALING_TYPES else None
    if TYPES[key] is ValueType.BOOL:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower())
    try:
        number = float(text)
    except ValueError:
        return None
    if TYPES[key] is ValueType.UINT32:
        return int(number) if number.is_integer() and 0 <= number < 1 << 32 else None
    return number if 0 <= number < 1e38 else None


def stated(metadata: Metadata, key: str) -> Any:
    """None if the key is absent. One of another type gives what it was meant to say, if that is clear."""
    value = metadata.values.get(metadata.key(key))
    if value is None or value.item_type is not None:
        return None
    return value.data if value.type is TYPES[key] else parsed(key, str(value.data))


def set_hyperparameter(metadata: Metadata, key: str, value: Any) -> Patch:
    held = array("f", [value])[0] if TYPES[key] is ValueType.FLOAT32 else value
    return Patch(metadata.key(key), Value(TYPES[key], held), f"{excerpt(metadata.key(key))} = {spelled(value)}")
