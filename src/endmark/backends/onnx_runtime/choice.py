"""Decides whether ONNX Runtime or llama.cpp runs a model. It works where ONNX Runtime is not installed."""

from importlib.util import find_spec

from endmark.backends.connect import installed_engine
from endmark.backends.machine import memory_limit
from endmark.backends.onnx_runtime.weights import BertConfig, CannotRun, bert_config
from endmark.backends.settings import EngineOptions
from endmark.formats.gguf.metadata import Metadata

# A weight is F32, and while the graph loads it is there twice.
_PEAK_BYTES_PER_PARAMETER = 8


def runnable_config(metadata: Metadata, options: EngineOptions) -> BertConfig:
    """Raises CannotRun if the model is left to llama.cpp."""
    config = bert_config(metadata)
    given = {"a flag after --": options.flags, "--gpu-layers": options.gpu_layers, "--mmproj": options.mmproj}
    if option := next(filter(given.get, given), None):
        raise CannotRun(f"{option} is only for llama.cpp")
    if not (find_spec("onnxruntime") and find_spec("onnx")):
        raise CannotRun("the packages onnxruntime and onnx are not installed; endmark's [serve] extra has them")
    if options.backend is None:
        needed, limit = _PEAK_BYTES_PER_PARAMETER * config.parameters, memory_limit()
        if 2 * needed > limit:
            share = f"over half of the {limit >> 20:,} MiB of memory"
            raise CannotRun(f"ONNX Runtime would take {needed >> 20:,} MiB to load it, {share}")
        if options.gpu_layers is None and (engine := installed_engine(options)) and engine.has_gpu():
            raise CannotRun("it can use a GPU here")
    return config
