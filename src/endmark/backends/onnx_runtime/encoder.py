"""Loads the graph into ONNX Runtime, and computes the pooled vectors of one batch."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from math import prod

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from endmark.backends.errors import EngineError
from endmark.backends.onnx_runtime import graph
from endmark.backends.onnx_runtime.token_table import TokenTable
from endmark.backends.onnx_runtime.weights import BertConfig, CannotRun
from endmark.backends.retrieval import Array, ModelInput, pool
from endmark.formats.gguf import keys
from endmark.formats.gguf.arrays import as_array
from endmark.formats.gguf.hyperparameter_keys import POSITION_EMBEDDINGS
from endmark.locate.tensors import GgufWeights
from endmark.text import excerpt

NAME = f"ONNX Runtime {onnxruntime.__version__}"
# Without flash attention, which not every processor gets, attention takes memory for each query times each key.
_QUERIES_PER_CALL = 512
_ONLY_FATAL_ERRORS = 4


class Interruption:
    """Lets another thread end a running batch, after the operator that is being computed."""

    def __init__(self) -> None:
        self.run_options = onnxruntime.RunOptions()

    def request(self) -> None:
        self.run_options.terminate = True


class BertEncoder:
    def __init__(self, config: BertConfig, weights: GgufWeights, threads: int) -> None:
        self.table = TokenTable(weights)
        self._positions = as_array(weights.read(POSITION_EMBEDDINGS))
        self._segments = np.zeros((1, config.width), np.float32)
        if keys.SEGMENT_EMBEDDINGS in weights.places:
            self._segments = np.atleast_2d(as_array(weights.read(keys.SEGMENT_EMBEDDINGS)))
        self._session = _open_session(config, weights, threads)

    def encode(self, inputs: Sequence[ModelInput], pooling: str, interruption: Interruption) -> list[Array]:
        """Returns each input's pooled vector. Several threads may call this at once."""
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index].ids))
        by_length = [inputs[index] for index in order]
        lengths = [len(each.ids) for each in by_length]
        wanted = [1 if pooling == "cls" and not each.unpooled else len(each.ids) for each in by_length]
        starts = np.cumsum([0, *lengths[:-1]])
        queries, attended = zip(*_attention_calls(lengths), strict=True)
        feed = {
            graph.EMBEDDINGS: self._embeddings(by_length),
            graph.QUERIES: list(queries),
            graph.KEYS: list(attended),
            graph.KEPT: np.concatenate([start + np.arange(count) for start, count in zip(starts, wanted, strict=True)]),
        }
        try:
            (hidden,) = self._session.run(None, feed, interruption.run_options)
        except Exception as error:  # Its errors have no narrower base class.
            raise EngineError(502, f"{NAME} failed: {error}") from error
        rows = dict(zip(order, np.split(hidden, np.cumsum(wanted[:-1], dtype=int)), strict=True))
        return [pool(rows[index], pooling, each.unpooled) for index, each in enumerate(inputs)]

    def _embeddings(self, inputs: Sequence[ModelInput]) -> Array:
        ids = np.fromiter(chain.from_iterable(each.ids for each in inputs), np.int64)
        positions = np.concatenate([np.arange(len(each.ids)) for each in inputs])
        second_from = [len(each.ids) if each.second_segment is None else each.second_segment for each in inputs]
        segments = positions >= np.repeat(second_from, [len(each.ids) for each in inputs])
        return np.asarray(self.table.rows(ids) + self._segments[segments.astype(int)] + self._positions[positions])


def _attention_calls(lengths: Sequence[int]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yields the positions of the queries and of the keys. Neighbouring inputs of one length share a call."""
    start = 0
    for length, same in groupby(lengths):
        end = start + length * len(list(same))
        positions = np.arange(start, end, dtype=np.int64).reshape(-1, length)
        if length <= _QUERIES_PER_CALL:
            yield positions, positions
        else:
            for row in positions:
                for first in range(0, length, _QUERIES_PER_CALL):
                    yield row[None, first : first + _QUERIES_PER_CALL], row[None]
        start = end


def _open_session(config: BertConfig, weights: GgufWeights, threads: int) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()  # Older builds for Windows ignore ORT_DISABLE_TELEMETRY.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # It would keep a memory plan for every shape of batch that it has seen.
    options.enable_mem_pattern = False
    # Between batches the cores are needed for tokenizing and HTTP.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    arrays = _dequantized(config, weights)
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays.values()))
    options.add_external_initializers(list(arrays), values)  # The session copies them.
    try:
        return onnxruntime.InferenceSession(
            graph.bert_graph(config), options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise CannotRun(f"{NAME} failed to load it: {excerpt(str(error), 300)}") from error


def _dequantized(config: BertConfig, weights: GgufWeights) -> dict[str, Array]:
    """They share one allocation, which the system gets back whole. Freed one by one, half of them would stay."""
    shapes = config.tensor_shapes()
    free, arrays = np.empty(sum(map(prod, shapes.values())), np.float32), {}
    for name, shape in shapes.items():
        arrays[name], free = free[: prod(shape)].reshape(shape[::-1]), free[prod(shape) :]
        arrays[name][...] = as_array(weights.read(name))
    return arrays
