"""Checks that a GGUF is a plain BERT of a size that we run."""

from collections.abc import Iterator
from math import isfinite, prod
from typing import NamedTuple

from endmark.checks.kind import is_causal
from endmark.errors import ModelError, UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.arrays import as_array
from endmark.formats.gguf.header import Tensor, TensorData
from endmark.formats.gguf.hyperparameter_keys import POSITION_EMBEDDINGS
from endmark.formats.gguf.metadata import Metadata
from endmark.models.architectures import BERT
from endmark.text import excerpt

# The graph holds its weights as F32, whatever the file's quantization. BERT-large has 303 million.
MAX_PARAMETERS = 500_000_000
_MAX_LAYERS = 128


class CannotRun(UsageError):
    """Why ONNX Runtime does not run a model, as a clause that can follow "because"."""


class BertConfig(NamedTuple):
    layers: int
    width: int
    heads: int
    feed_forward: int
    context: int
    epsilon: float

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that the graph holds. The length of a row comes first, as in a GGUF."""
        width, inner = self.width, self.feed_forward
        weights: dict[str, tuple[int, ...]] = {"token_embd_norm": (width,)}
        for layer in range(self.layers):
            block = {
                **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width)),
                **dict.fromkeys(("attn_output_norm", "layer_output_norm"), (width,)),
                "ffn_up": (width, inner),
                "ffn_down": (inner, width),
            }
            weights |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        biases = {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
        return {f"{name}.weight": shape for name, shape in weights.items()} | biases

    @property
    def parameters(self) -> int:
        """Without the token table, which stays in the file."""
        return sum(map(prod, self.tensor_shapes().values())) + self.context * self.width


def bert_config(metadata: Metadata) -> BertConfig:
    """Raises CannotRun for any file that is not exactly what the graph computes, so that llama.cpp judges it."""
    if metadata.architecture != BERT:
        raise CannotRun(f"its architecture is {excerpt(metadata.architecture)}, not {BERT}")
    if is_causal(metadata):
        raise CannotRun("it uses causal attention")
    if metadata.big_endian:
        raise CannotRun("the file is big-endian")
    names = ("block_count", "embedding_length", "attention.head_count", "feed_forward_length", "context_length")
    layers, width, heads, feed_forward, context = (_size(metadata, name) for name in names)
    epsilon = metadata.values.get(key := metadata.key("attention.layer_norm_epsilon"))
    if not (epsilon and isinstance(epsilon.data, float) and isfinite(epsilon.data) and epsilon.data >= 0):
        raise CannotRun(f"{key} is absent or unusable")
    if layers > _MAX_LAYERS or width % heads:
        raise CannotRun(f"it has {layers} layers and {heads} attention heads at a width of {width}")
    config = BertConfig(layers, width, heads, feed_forward, context, epsilon.data)
    if config.parameters > MAX_PARAMETERS:
        limit = f"over the limit of {MAX_PARAMETERS:,}"
        raise CannotRun(f"it has {config.parameters:,} parameters outside its token table, {limit}")
    if fault := next(_tensor_faults(metadata, config), None):
        raise CannotRun(fault)
    return config


def _size(metadata: Metadata, name: str) -> int:
    sizes = set(metadata.integers(metadata.key(name)))
    if len(sizes) != 1 or min(sizes) < 1:
        raise CannotRun(f"{metadata.key(name)} is absent or unusable")
    return min(sizes)


def _tensor_faults(metadata: Metadata, config: BertConfig) -> Iterator[str]:
    tensors = metadata.tensors
    shapes = config.tensor_shapes() | {
        keys.EMBEDDINGS: (config.width, len(metadata.vocabulary)),
        POSITION_EMBEDDINGS: (config.width, config.context),
    }
    if keys.SEGMENT_EMBEDDINGS in tensors:
        # With a single segment, the converter writes a vector.
        rows = metadata.integer(keys.SEGMENT_COUNT) or 1
        is_vector = rows == 1 and len(tensors[keys.SEGMENT_EMBEDDINGS].shape) == 1
        shapes[keys.SEGMENT_EMBEDDINGS] = (config.width,) if is_vector else (config.width, rows)
    for name, shape in shapes.items():
        if name not in tensors:
            yield f"it lacks the tensor {name}"
        elif tensors[name].shape != shape:
            yield f"the tensor {name} has the shape {tensors[name].shape}, not {shape}"
    # A reranker's head comes after the pooling, and the server applies it.
    for name in tensors.keys() - shapes.keys():
        if not name.startswith("cls."):
            yield f"it has the tensor {excerpt(name)}, which a plain BERT lacks"
    for tensor in {tensors[name].type: tensors[name] for name in shapes.keys() & tensors.keys()}.values():
        if not _can_dequantize(tensor):
            yield f"the gguf package cannot dequantize the tensor {tensor.name}, of ggml type {tensor.type}"


def _can_dequantize(tensor: Tensor) -> bool:
    row = tensor._replace(shape=tensor.shape[:1])
    try:
        return bool(row.size) and as_array(TensorData(row.shape, row.type, bytes(row.size or 0))).shape == row.shape
    except ModelError:
        return False
