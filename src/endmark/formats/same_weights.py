"""Tells whether two samples of a tensor have the same weights, though each may be rounded or quantized.

A quantizer rounds the weights of a group with one scale, so it never reverses the order of two of them. Training does,
even where it moves them by far less than quantization does. That is how a LoRA merge is told from its base.
"""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quantize
from numpy.typing import NDArray

from endmark.formats.gguf.arrays import as_array
from endmark.formats.gguf.header import BF16, F16, FLOAT_TYPES, TensorData

_Array = NDArray[np.float32]
# How many weights in a row share a scale. The other types round several weights together, in no such order.
_GROUPS: dict[int, int] = {
    **dict.fromkeys((Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q4_K, Type.Q5_K), 32),
    **dict.fromkeys((Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4), 32),
    **dict.fromkeys((Type.Q2_K, Type.Q3_K, Type.Q6_K), 16),
}
_LEAST_CORRELATION = 0.9


def can_compare(ggml_type: int) -> bool:
    return ggml_type in FLOAT_TYPES or ggml_type in _GROUPS


def have_same_weights(one: TensorData, other: TensorData, is_copied: bool) -> bool | None:
    """`is_copied` says that the converter is known to copy this tensor.

    Otherwise it may have scaled or rearranged it, and the result is None if the two are not even alike.
    """
    ours, theirs = as_array(one).ravel(), as_array(other).ravel()
    if len(ours) != len(theirs):
        return None
    groups = [_GROUPS[each.type] for each in (one, other) if each.type in _GROUPS]
    with np.errstate(all="ignore"):
        if not groups and _are_equal(ours, theirs):
            return True
        if not np.corrcoef(ours, theirs)[0, 1] > _LEAST_CORRELATION:
            return False if is_copied else None
        # Neither is a rounding of the other if both were rounded from F32.
        may_be_rounded = {one.type, other.type} == {F16, BF16} and np.allclose(ours, theirs, rtol=2**-7, atol=1e-7)
        if is_copied and not (groups or may_be_rounded):
            return False
        return _have_same_order(ours, theirs, min(groups, default=len(ours)))


def _are_equal(ours: _Array, theirs: _Array) -> bool:
    """Either may be the other in fewer bits. The converter adds 1 to the norms of models such as Gemma."""
    pairs = ((ours, theirs), (theirs, ours), (ours, theirs + 1), (theirs, ours - 1))
    return any(np.array_equal(rounded, each) for rounded, exact in pairs for each in _roundings(exact))


def _roundings(weights: _Array) -> list[_Array]:
    in_bf16 = TensorData(weights.shape, BF16, quantize(weights, Type.BF16).tobytes())
    return [weights, weights.astype(np.float16).astype(np.float32), as_array(in_bf16)]


def _have_same_order(ours: _Array, theirs: _Array, group: int) -> bool:
    ours, theirs = (each[: len(each) // group * group].reshape(-1, group) for each in (ours, theirs))
    in_their_order = np.take_along_axis(ours, np.lexsort((ours, theirs)), axis=1)
    return bool((np.diff(in_their_order) >= 0).all())
