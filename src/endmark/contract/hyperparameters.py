"""The numbers that change a model's output without changing the shape of any tensor.

The value of the aspect maps some of the names below to their values. A name that one side lacks is not compared.
"""

from collections.abc import Iterator, Mapping
from math import inf, isclose
from typing import Any, NamedTuple, TypeAlias

Hyperparameters: TypeAlias = Mapping[str, Any]

CONTEXT = "context length"
ROPE_BASE = "RoPE base"
LOCAL_ROPE_BASE = "RoPE base of the sliding-window layers"
ROPE_DIMENSIONS = "number of RoPE dimensions"
ROPE_SCALING = "RoPE scaling"
ROPE_FACTORS = "table of RoPE frequency factors"
"""`llama3`, `longrope` or None. A GGUF has these factors as tensors."""
SLIDING_WINDOW = "sliding window"
RMS_EPSILON = "RMS norm epsilon"
LAYER_NORM_EPSILON = "layer norm epsilon"
ATTENTION_SOFTCAP = "attention logit softcap"
FINAL_SOFTCAP = "final logit softcap"
EXPERTS_USED = "number of experts per token"
EXPERT_GATING = "expert gating function"
EXPERT_SCALE = "scale of the expert weights"
EXPERT_NORM = "normalization of the expert weights"

# A GGUF has 32-bit floats, and a config may have rounded a computed number.
_TOLERANCE = 1e-4


class RopeScaling(NamedTuple):
    kind: str = "none"
    """`none`, `linear` or `yarn`."""
    factor: float = 1
    original_context: int | None = None
    """For YaRN and LongRoPE."""
    attention_factor: float = 1
    """A multiplier besides the one that YaRN applies by default."""
    mscale_all_dim: float = 0

    def __str__(self) -> str:
        parts = [f"{self.kind} by {self.factor:g}"] if self.kind != "none" else []
        parts += [f"from {self.original_context} tokens"] if self.original_context else []
        parts += [f"with the attention factor {self.attention_factor:g}"] if self.attention_factor != 1 else []
        parts += [f"with mscale_all_dim {self.mscale_all_dim:g}"] if self.mscale_all_dim else []
        return " ".join(parts) or "none"


def spelled(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}" if value.is_integer() else f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, RopeScaling) and isinstance(other, RopeScaling):
        if None in (one.original_context, other.original_context):
            other = other._replace(original_context=one.original_context)
        return all(map(is_same, one, other))
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    if are_numbers and float in (type(one), type(other)):
        return isclose(one, other, rel_tol=_TOLERANCE) or repr(one) == repr(other)
    return bool(one == other)


def differing(needed: Hyperparameters, applied: Hyperparameters) -> Iterator[str]:
    context = needed.get(CONTEXT) or inf
    for name in (name for name in needed if name in applied):
        wanted, actual = needed[name], applied[name]
        if name == SLIDING_WINDOW:  # One that holds the whole context has no effect.
            wanted, actual = (min(window or inf, context) for window in (wanted, actual))
        is_longer = name == CONTEXT and (actual or 0) > (wanted or 0)
        if not (is_longer or is_same(wanted, actual)):
            yield name
