"""Tensors of a GGUF or of a source, as numpy arrays."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from endmark.errors import ModelError
from endmark.formats.gguf.tensors import TensorData
from endmark.locate.loader import LocatedModel
from endmark.locate.tensors import read_gguf_tensor

Array: TypeAlias = NDArray[np.float32]


def as_array(tensor: TensorData) -> Array:
    from gguf import GGMLQuantizationType, dequantize

    try:
        rows = np.frombuffer(tensor.data, np.uint8).reshape(*reversed(tensor.shape[1:]), -1)
        return np.asarray(dequantize(rows, GGMLQuantizationType(tensor.type)), dtype=np.float32)
    except (ValueError, NotImplementedError) as error:
        raise ModelError(f"cannot decode a tensor of ggml type {tensor.type}: {error}") from error


def read_gguf_array(model: LocatedModel, name: str, rows: Sequence[int] | None = None) -> Array:
    assert model.location is not None
    return as_array(read_gguf_tensor(model.location, name, rows))
