"""How an engine must be started for a model. No I/O."""

import math
from pathlib import Path

from endmark.backends.flags import slots_in
from endmark.backends.llama_server import LlamaServer
from endmark.backends.settings import USUAL_SLOTS, EngineOptions, Launch
from endmark.checks.kind import is_causal
from endmark.checks.model import ResolvedModel
from endmark.formats.gguf.metadata import Edit
from endmark.formats.gguf.values import uint32
from endmark.models.architectures import ENCODER_ARCHITECTURES

_DEFAULT_CONTEXT = 8192
# The work of attention grows as the square of a batch, so only a batch this small is filled with many inputs.
_SMALL_BATCH = 512
# Old builds gather this many tokens whatever they are told, and abort if the batch cannot hold them.
_LEAST_BATCH = 64
# llama-server refuses a causal model's input that fills its context exactly.
_HEADROOM = 256


def trained_context(resolved: ResolvedModel) -> int:
    return resolved.metadata.integer(resolved.metadata.key("context_length")) or _DEFAULT_CONTEXT


def launch_for(
    resolved: ResolvedModel,
    backend: type[LlamaServer],
    path: Path,
    options: EngineOptions,
    pooling: str | None,
    overrides: tuple[Edit, ...],
) -> Launch:
    """Without `pooling` it generates."""
    if pooling:
        # Any layer after the pooling needs the vector's own length, so where that is lost we pool.
        pooling = "none" if pooling != "rank" and backend.always_normalizes() else pooling
        return for_vectors(resolved, path, options, pooling, overrides, backend.short_inputs_at_once)
    lacks_a_stop = any(resolved.differences(profile, overrides).of("stop", "missing") for profile in backend.profiles)
    return Launch(model=path, context=options.context, slots=options.slots, overrides=overrides, special=lacks_a_stop)


def for_vectors(
    resolved: ResolvedModel,
    path: Path,
    options: EngineOptions,
    pooling: str,
    overrides: tuple[Edit, ...],
    short_inputs_at_once: int = USUAL_SLOTS,
) -> Launch:
    """Each slot holds the whole context, and so does a batch unless the engine can take an input in pieces."""
    context, causal = (
        min(options.context or trained_context(resolved), trained_context(resolved)),
        is_causal(resolved.metadata),
    )
    in_pieces = causal and pooling == "last"
    asked = slots_in(options.flags) or options.slots
    if resolved.metadata.architecture in ENCODER_ARCHITECTURES:
        # The operator's own flags may set a context, which more slots would cut into smaller shares.
        slots = asked or (short_inputs_at_once if context <= _SMALL_BATCH and not options.flags else USUAL_SLOTS)
    else:  # With several slots, llama.cpp cuts the inputs of a model with a cache to equal lengths.
        slots = (asked or 1) if in_pieces else 1
    if causal:
        context += _HEADROOM
        longer = Edit(resolved.metadata.key("context_length"), uint32(trained_context(resolved) + _HEADROOM), "")
        overrides = (*overrides, longer)
    # llama.cpp aborts on a batch that it must pool and cannot share out evenly among the slots.
    batch = None if in_pieces else math.ceil(max(context, _LEAST_BATCH) / slots) * slots
    return Launch(model=path, context=context * slots, slots=slots, batch=batch, pooling=pooling, overrides=overrides)
