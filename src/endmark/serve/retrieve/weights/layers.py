"""The layers that follow an encoder, as numpy functions from a batch of vectors to a batch of vectors, and their
weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from endmark.backends.retrieval import Array, Layer
from endmark.errors import SourceError
from endmark.formats.gguf.arrays import as_array
from endmark.formats.hf.modules import Dense
from endmark.formats.hf.source import Source
from endmark.locate.loader import LocatedModel
from endmark.locate.tensors import Safetensors
from endmark.text import excerpt


def read_gguf_array(model: LocatedModel, name: str, rows: Sequence[int] | None = None) -> Array:
    return as_array(model.read_tensor(name, rows))


def identity(x: Array) -> Array:
    return x


def sigmoid(x: Array) -> Array:
    """This form neither overflows nor rounds a small probability to zero."""
    return np.asarray(np.exp(-np.logaddexp(0, -x)), dtype=x.dtype)


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2, dtype=np.float32)


def _gelu_by_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2, dtype=np.float32)


# By the names of torch's classes in lower case, and by transformers' names.
_ACTIVATIONS: dict[str, Layer] = {
    **dict.fromkeys(("identity", "linear"), identity),
    **dict.fromkeys(("silu", "swish"), lambda x: x * sigmoid(x)),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), _gelu_by_tanh),
    "gelu": _gelu,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
}
LAYER_NORM_EPSILON = 1e-5


def normalized(vectors: Array, order: float = 2) -> Array:
    lengths = np.linalg.norm(vectors.astype(np.float64), ord=order, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), dtype=np.float32)


def activation(owner: str, name: str) -> Layer:
    if name.lower() not in _ACTIVATIONS:
        raise SourceError(f"{owner}: the activation {excerpt(name)} is not supported")
    return _ACTIVATIONS[name.lower()]


def _require_width(name: str, vectors: Array, width: int) -> None:
    if vectors.shape[1] != width:
        raise SourceError(f"the layer {name} does not take this model's {vectors.shape[1]} dimensions")


def affine(name: str, weight: Array, bias: Array | None) -> Layer:
    def apply(vectors: Array) -> Array:
        _require_width(name, vectors, weight.shape[-1])
        return np.asarray(vectors @ np.atleast_2d(weight).T + (0 if bias is None else bias), dtype=np.float32)

    return apply


def _saved(weights: Safetensors, name: str) -> tuple[Array, Array | None]:
    bias = as_array(weights.read(f"{name}.bias")) if f"{name}.bias" in weights else None
    return as_array(weights.read(f"{name}.weight")), bias


def linear(weights: Safetensors, name: str) -> Layer:
    return affine(name, *_saved(weights, name))


def _dense(source: Source, folder: str, dense: Dense) -> Layer:
    weights = Safetensors(source.files, folder)
    inner, activated = linear(weights, "linear"), activation(source.name, dense.activation)
    if not dense.adds_input:
        return lambda vectors: activated(inner(vectors))
    shortcut = identity if dense.inputs == dense.outputs else linear(weights, "residual")
    return lambda vectors: activated(inner(vectors)) + shortcut(vectors)


def layer_norm(scale: Array, shift: Array | None, epsilon: float) -> Layer:
    def apply(vectors: Array) -> Array:
        _require_width("norm", vectors, scale.size)
        centred = vectors - vectors.mean(axis=1, keepdims=True)
        spread = np.sqrt(vectors.var(axis=1, keepdims=True) + epsilon)
        return np.asarray(centred / spread * scale.ravel() + (0 if shift is None else shift), dtype=np.float32)

    return apply


def saved_norm(weights: Safetensors, name: str, epsilon: float = LAYER_NORM_EPSILON) -> Layer:
    return layer_norm(*_saved(weights, name), epsilon)


def after_pooling(source: Source, skip_dense: bool) -> tuple[list[Layer], bool]:
    """Returns the source's layers after pooling, without a final Normalize, and whether it has one."""
    layers: list[Layer] = []
    for module in source.modules:
        if module.type == "Normalize":
            layers.append(normalized)
        elif module.type == "LayerNorm":
            layers.append(saved_norm(Safetensors(source.files, module.folder), "norm"))
        elif module.dense and not skip_dense:
            layers.append(_dense(source, module.folder, module.dense))
    normalizes = layers[-1:] == [normalized]
    return layers[: len(layers) - normalizes], normalizes


def score_activation(source: Source) -> Layer:
    return activation(source.name, source.score_activation)
