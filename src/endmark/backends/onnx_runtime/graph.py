"""Describes BERT's layers as an ONNX graph. No I/O.

A batch is one long row of tokens without padding, so every matrix product does only useful work. Attention alone must
keep the inputs apart, and runs once for each group of inputs that have the same length.
"""

from itertools import count
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from endmark.backends.onnx_runtime.weights import BertConfig

# The graph's inputs.
EMBEDDINGS = "embeddings"
"""For each token, the sum of its token, position and segment embeddings."""
QUERIES, KEYS = "queries", "keys"
"""For each call of attention, a matrix with the positions of its query tokens, and one with those that they attend to.
All the queries in turn must be all the tokens in order.
"""
KEPT = "kept"
"""The positions whose vectors are wanted. The last layer's feed-forward network skips the others."""

_FUSED_OPERATORS = "com.microsoft"
_OPSETS = (helper.make_opsetid("", 17), helper.make_opsetid(_FUSED_OPERATORS, 1))
_IR_VERSION = 8


def bert_graph(config: BertConfig) -> bytes:
    """Returns the serialized model. Its weights are left out, and must be supplied under their GGUF names."""
    builder = _Builder(config)
    hidden = builder.norm(EMBEDDINGS, "token_embd_norm")
    for layer in range(config.layers):
        hidden = builder.block(hidden, f"blk.{layer}", is_last=layer == config.layers - 1)
    inputs = [
        helper.make_tensor_value_info(EMBEDDINGS, TensorProto.FLOAT, [None, config.width]),
        *(helper.make_tensor_sequence_value_info(name, TensorProto.INT64, [None, None]) for name in (QUERIES, KEYS)),
        helper.make_tensor_value_info(KEPT, TensorProto.INT64, [None]),
    ]
    weights = [_external(name, shape) for name, shape in config.tensor_shapes().items()]
    graph = helper.make_graph(builder.nodes, "bert", inputs, [builder.output(hidden)], weights)
    return bytes(helper.make_model(graph, opset_imports=_OPSETS, ir_version=_IR_VERSION).SerializeToString())


def _external(name: str, shape: tuple[int, ...]) -> TensorProto:
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape[::-1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="supplied")
    return tensor


class _Builder:
    def __init__(self, config: BertConfig) -> None:
        self._config = config
        self._names = map("value_{}".format, count())
        self.nodes: list[NodeProto] = []

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Appends a node, and returns the name of its result."""
        self.nodes.append(helper.make_node(operator, inputs, [name := next(self._names)], **attributes))
        return name

    def output(self, name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, self._config.width])

    def _linear(self, rows: str, name: str) -> str:
        return self._add("Gemm", rows, f"{name}.weight", f"{name}.bias", transB=1)

    def norm(self, rows: str, name: str) -> str:
        return self._add("LayerNormalization", rows, f"{name}.weight", f"{name}.bias", epsilon=self._config.epsilon)

    def block(self, hidden: str, name: str, is_last: bool) -> str:
        attention = self._attention(*(self._linear(hidden, f"{name}.attn_{part}") for part in "qkv"))
        attended = self._add("ConcatFromSequence", self._add("SequenceMap", QUERIES, KEYS, body=attention), axis=0)
        if is_last:
            attended, hidden = self._add("Gather", attended, KEPT), self._add("Gather", hidden, KEPT)
        # Add and LayerNormalization together take a quarter of the time of the fused SkipLayerNormalization.
        hidden = self._add("Add", self._linear(attended, f"{name}.attn_output"), hidden)
        hidden = self.norm(hidden, f"{name}.attn_output_norm")
        inner = self._add("Gemm", hidden, f"{name}.ffn_up.weight", transB=1)
        inner = self._add("BiasGelu", inner, f"{name}.ffn_up.bias", domain=_FUSED_OPERATORS)
        hidden = self._add("Add", self._linear(inner, f"{name}.ffn_down"), hidden)
        return self.norm(hidden, f"{name}.layer_output_norm")

    def _attention(self, query: str, key: str, value: str) -> GraphProto:
        """The subgraph for one call of attention. It needs no mask, which lets ONNX Runtime use flash attention."""
        first = len(self.nodes)
        queries, keys = next(self._names), next(self._names)
        gathered = [self._add("Gather", *pair) for pair in ((query, queries), (key, keys), (value, keys))]
        attended = self._add("MultiHeadAttention", *gathered, num_heads=self._config.heads, domain=_FUSED_OPERATORS)
        rows = self._add("Flatten", attended, axis=2)
        self.nodes, body = self.nodes[:first], self.nodes[first:]
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [None, None]) for name in (queries, keys)]
        return helper.make_graph(body, "attention", inputs, [self.output(rows)])
