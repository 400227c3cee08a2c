"""A tensor's data as numbers. Importing this costs more than a whole check, so it is imported late."""

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from endmark.errors import ModelError
from endmark.formats.gguf.header import TensorData


def as_array(tensor: TensorData) -> NDArray[np.float32]:
    try:
        rows = np.frombuffer(tensor.data, np.uint8).reshape(*reversed(tensor.shape[1:]), -1)
        return np.asarray(dequantize(rows, GGMLQuantizationType(tensor.type)), dtype=np.float32)
    except (ValueError, NotImplementedError) as error:
        raise ModelError(f"cannot decode a tensor of ggml type {tensor.type}: {error}") from error
