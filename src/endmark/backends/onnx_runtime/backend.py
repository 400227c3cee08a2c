"""The backend itself: an encoder in the server's own process, with the `tokenizers` library as its tokenizer."""

import asyncio
from collections.abc import Sequence
from math import prod

import numpy as np

from endmark.backends.backend import Backend, EngineInfo
from endmark.backends.client import Json
from endmark.backends.gguf_tokenizer import token_bytes
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.machine import default_threads
from endmark.backends.onnx_runtime.batching import Batcher, BatchLimits
from endmark.backends.onnx_runtime.encoder import NAME, BertEncoder
from endmark.backends.onnx_runtime.weights import BertConfig
from endmark.backends.retrieval import Array, ModelInput, require_finite
from endmark.backends.settings import EngineOptions
from endmark.checks.model import ResolvedModel
from endmark.engines.registry import DEFAULT
from endmark.locate.tensors import GgufWeights

# A larger batch is no faster, and a new request must wait for the running one.
_TOKENS_PER_THREAD = 512
_MOST_BATCH_TOKENS = 4096
_MOST_BATCH_INPUTS = 256


class OnnxRuntime(Backend):
    def __init__(
        self,
        resolved: ResolvedModel,
        config: BertConfig,
        weights: GgufWeights,
        tokenizer: HfTokenizer,
        options: EngineOptions,
    ) -> None:
        threads = options.threads or default_threads()
        self._limits = limits = BatchLimits(
            tokens=min(_TOKENS_PER_THREAD * threads, _MOST_BATCH_TOKENS), inputs=options.slots or _MOST_BATCH_INPUTS
        )
        self._encoder = BertEncoder(config, weights, threads)
        # One input that exceeds a batch can take minutes, so those run beside the others and not in turn with them.
        self._usual_inputs, self._long_inputs = (Batcher(self._encoder.encode, limits) for _ in range(2))
        self._resolved, self._tokenizer = resolved, tokenizer
        context, tensors = min(options.context or config.context, config.context), resolved.metadata.tensors.values()
        meta = {
            "n_vocab": len(resolved.vocabulary),
            "n_ctx_train": config.context,
            "n_embd": config.width,
            "n_params": sum(prod(tensor.shape) for tensor in tensors),
            "size": sum(tensor.size or 0 for tensor in tensors),
        }
        self.info = EngineInfo(
            name=NAME,
            model="",
            context=context,
            # It reads a header as llama.cpp does.
            applied=resolved.view(DEFAULT).applied,
            profile=DEFAULT,
            slots=limits.inputs,
            batch_tokens=max(limits.tokens, context),
            props={"default_generation_settings": {"n_ctx": context}, "total_slots": limits.inputs},
            model_entry={"meta": meta},
        )

    async def vectors(self, inputs: Sequence[ModelInput], pooling: str) -> Array:
        vectors: dict[int, Array] = {}
        for batcher, is_long in (self._usual_inputs, False), (self._long_inputs, True):
            own = {place: each for place, each in enumerate(inputs) if (len(each.ids) > self._limits.tokens) == is_long}
            vectors.update(zip(own, await batcher.vectors(list(own.values()), pooling), strict=True))
        return require_finite(np.stack([vectors[place] for place in range(len(inputs))]))

    async def tokenize(self, texts: Sequence[str], parse_special: bool) -> list[list[int]]:
        return await asyncio.to_thread(self._tokenizer.encode, texts, parse_special)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return b"".join(token_bytes(self._resolved, tokens)).decode(errors="replace")

    async def token_pieces(self, tokens: Sequence[int]) -> list[Json]:
        pieces = zip(tokens, token_bytes(self._resolved, tokens), strict=True)
        return [{"id": token, "piece": _text_or_numbers(piece)} for token, piece in pieces]

    async def is_healthy(self) -> bool:
        return await asyncio.to_thread(self._encoder.table.is_intact)


def _text_or_numbers(piece: bytes) -> str | list[int]:
    """Like llama-server, gives the bytes of a piece that is not whole UTF-8."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
