"""Chooses the backend for a model, and starts it with the model's repairs applied."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from endmark.backends import launching
from endmark.backends.backend import Backend
from endmark.backends.connect import HOW_TO_INSTALL, chosen_backend, connect, installed_engine
from endmark.backends.gguf_tokenizer import gguf_tokenizer
from endmark.backends.hf_tokenizer import HfTokenizer, trusted_source_tokenizer
from endmark.backends.onnx_runtime.choice import runnable_config
from endmark.backends.onnx_runtime.weights import CannotRun
from endmark.backends.segments import segmented_copy
from endmark.backends.settings import ONNX_RUNTIME, EngineOptions
from endmark.checks.model import ResolvedModel
from endmark.errors import UsageError
from endmark.locate.loader import LocatedModel, local_path
from endmark.serve.repairing import RepairedModel, repaired, repaired_in_memory
from endmark.serve.retrieve.setup import RetrieverSetup, retriever_setup


class StartedBackend(NamedTuple):
    backend: Backend
    repair: RepairedModel
    setup: RetrieverSetup | None = None
    """None for a model that generates."""
    tokenizer: HfTokenizer | None = None
    """None if the backend's own tokenizer is used."""
    why_not_onnx_runtime: str | None = None
    """None if it runs, or was never a choice."""


@asynccontextmanager
async def start_backend(
    model: LocatedModel, resolved: ResolvedModel, options: EngineOptions, parse_special: bool
) -> AsyncIterator[StartedBackend]:
    is_asked_for, started, why_not = options.backend == ONNX_RUNTIME, None, None
    is_a_choice = options.backend is None and not (resolved.generates or options.needs_llama_cpp)
    if (is_asked_for or is_a_choice) and not options.upstream:
        try:
            started = _in_onnx_runtime(model, resolved, options, parse_special)
        except CannotRun as cause:
            if is_asked_for:
                raise UsageError(f"ONNX Runtime cannot run this model, because {cause}") from cause
            if not installed_engine(options):
                message = f"no engine: {HOW_TO_INSTALL}; ONNX Runtime does not run it, because {cause}"
                raise UsageError(message) from cause
            why_not = str(cause)
    if started:
        yield started
    else:
        async with _in_an_engine(model, resolved, options, parse_special) as started:
            yield started._replace(why_not_onnx_runtime=why_not)


def _in_onnx_runtime(
    model: LocatedModel, resolved: ResolvedModel, options: EngineOptions, parse_special: bool
) -> StartedBackend:
    if resolved.generates:
        raise CannotRun("it generates text")
    repair = repaired_in_memory(model, resolved)
    resolved = repair.resolved
    config = runnable_config(resolved.metadata, options)
    local_path(model)  # A file on the hub is downloaded, and one at a URL is refused.
    setup = retriever_setup(model, resolved, is_upstream=False)
    if not setup.needs_only_vectors:
        raise CannotRun("its reranking head is of a kind that endmark does not compute")
    tokenizer = trusted_source_tokenizer(resolved, parse_special) or gguf_tokenizer(resolved, parse_special)
    if tokenizer is None:
        raise CannotRun("the tokenizers library cannot load this file's tokenizer; --source supplies the original")
    # Importing ONNX Runtime takes over a second.
    from endmark.backends.onnx_runtime.backend import OnnxRuntime

    assert model.weights is not None
    return StartedBackend(
        OnnxRuntime(resolved, config, model.weights.fetched(), tokenizer, options), repair, setup, tokenizer
    )


@asynccontextmanager
async def _in_an_engine(
    model: LocatedModel, resolved: ResolvedModel, options: EngineOptions, parse_special: bool
) -> AsyncIterator[StartedBackend]:
    startable = chosen_backend(options)
    repair = repaired(model, resolved, startable) if startable else RepairedModel(model, resolved)
    model, resolved = repair.model, repair.resolved
    path = local_path(model) if startable else None
    tokenizer = None if resolved.generates else trusted_source_tokenizer(resolved, parse_special)
    setup = None if resolved.generates else retriever_setup(model, resolved, is_upstream=startable is None)
    launch = None
    if startable and path:
        pooling = setup.pooling if setup else None
        launch = launching.launch_for(resolved, startable, path, options, pooling, repair.overrides)
        if setup and setup.has_segment_ids:
            launch = replace(launch, model=segmented_copy(model), second_segment_offset=len(resolved.vocabulary))
    async with connect(resolved, options, launch, model.name) as engine:
        if setup and not tokenizer:
            tokenizer = engine.replacement_tokenizer(resolved, parse_special)
        yield StartedBackend(engine, repair, setup, tokenizer)
