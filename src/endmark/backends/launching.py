"""Works out the launch configuration (context, slots, batch size and pooling) that a model needs. No I/O."""

import math
from pathlib import Path
from typing import TypeAlias

from endmark.backends.flags import slots_in
from endmark.backends.llama_server import LlamaServer
from endmark.backends.settings import DEFAULT_SLOTS, EngineOptions, LaunchConfig
from endmark.checks.kind import is_causal
from endmark.checks.model import ResolvedModel
from endmark.formats.gguf.hyperparameter_keys import POSITION_EMBEDDINGS
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.values import uint32
from endmark.models.architectures import ENCODER_ARCHITECTURES

StartableBackend: TypeAlias = type[LlamaServer]
"""The class of an engine that endmark can start."""

_DEFAULT_CONTEXT = 8192
# Old builds collect this many tokens regardless of the batch size, and abort if they do not fit.
_LEAST_BATCH = 64
# llama-server refuses a causal model's input that fills its context exactly.
_HEADROOM = 256


def trained_context(resolved: ResolvedModel) -> int:
    return resolved.metadata.integer(resolved.metadata.key("context_length")) or _DEFAULT_CONTEXT


def launch_for(
    resolved: ResolvedModel,
    backend: StartableBackend,
    path: Path,
    options: EngineOptions,
    pooling: str | None,
    overrides: tuple[Patch, ...],
) -> LaunchConfig:
    """`pooling` is None for a model that generates."""
    if pooling:
        # Layers after the pooling need the unnormalized vector. If this build always normalizes, endmark pools instead.
        pooling = "none" if pooling != "rank" and backend.always_normalizes() else pooling
        return for_vectors(resolved, path, options, pooling, overrides)
    lacks_a_stop = any(resolved.compared_with(profile, overrides).of("stop", "missing") for profile in backend.profiles)
    return LaunchConfig(
        model=path, context=options.context, slots=options.slots, overrides=overrides, special=lacks_a_stop
    )


def for_vectors(
    resolved: ResolvedModel,
    path: Path,
    options: EngineOptions,
    pooling: str,
    overrides: tuple[Patch, ...],
) -> LaunchConfig:
    """Each slot gets the whole context. So does the batch, unless the engine can split an input across batches."""
    context, causal = (
        min(options.context or trained_context(resolved), trained_context(resolved)),
        is_causal(resolved.metadata),
    )
    splits_inputs = causal and pooling == "last"
    asked = slots_in(options.flags) or options.slots
    if resolved.metadata.architecture in ENCODER_ARCHITECTURES:
        slots = asked or DEFAULT_SLOTS
    else:  # With several slots, llama.cpp splits the inputs of a model that has a KV cache into equal lengths.
        slots = (asked or 1) if splits_inputs else 1
    if causal:
        context += _HEADROOM
    # A table of positions has one row for each token of the context, and the file would not load with a longer one.
    if causal and POSITION_EMBEDDINGS not in resolved.metadata.tensors:
        longer = Patch(resolved.metadata.key("context_length"), uint32(trained_context(resolved) + _HEADROOM), "")
        overrides = (*(patch for patch in overrides if patch.key != longer.key), longer)
    # llama.cpp aborts when it must pool a batch whose size is not a multiple of the number of slots.
    batch = None if splits_inputs else math.ceil(max(context, _LEAST_BATCH) / slots) * slots
    return LaunchConfig(
        model=path, context=context * slots, slots=slots, batch=batch, pooling=pooling, overrides=overrides
    )
