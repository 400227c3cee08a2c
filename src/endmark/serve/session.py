"""Assembles a serving session: the model, its backend, and the generator, embedder or reranker on top of them."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from endmark.backends import launching
from endmark.backends.errors import RequestError
from endmark.backends.settings import EngineOptions
from endmark.checks.kind import is_causal
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve
from endmark.errors import SourceInPlaceOfGguf, UsageError
from endmark.locate.loader import LocatedModel
from endmark.serve.encoding import PromptEncoder
from endmark.serve.generate.generator import Generator
from endmark.serve.repairing import warn_of_what_remains
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.reranking import Reranker
from endmark.serve.served_model import Policy, ServedModel
from endmark.serve.starting import start_backend
from endmark.text import printable

_Service = TypeVar("_Service")
_log = logging.getLogger("endmark")


@dataclass
class Session:
    served: ServedModel
    inputs: InputEncoder
    service: Generator | Embedder | Reranker

    def service_for(self, kind: type[_Service], action: str) -> _Service:
        """Returns the service, or rejects the request if the model is of another kind."""
        if not isinstance(self.service, kind):
            raise RequestError(f"this model's kind is {self.served.contract.kind}, so it cannot {action}")
        return self.service


def _refuse_unusable_template(resolved: ResolvedModel, is_upstream: bool) -> None:
    if not (resolved.has_chosen_template or resolved.lenient):
        return
    flag = "--template" if resolved.has_chosen_template else "--lenient"
    if not resolved.generates:
        raise UsageError(f"{flag} is for a model that generates, and this model's kind is {resolved.kind}")
    if is_upstream:
        advice = f"leave out --upstream, or start the upstream on a file that `fix` has repaired with {flag}"
        raise UsageError(f"{flag} cannot be combined with --upstream, which uses its own chat template; {advice}")


@asynccontextmanager
async def open_session(model: LocatedModel, options: EngineOptions, policy: Policy) -> AsyncIterator[Session]:
    resolved = resolve(model.loaded)
    if model.location is None:
        raise SourceInPlaceOfGguf(model.name)
    _refuse_unusable_template(resolved, is_upstream=bool(options.upstream))
    package = model.location.ollama
    name = PurePath(model.name).name if model.location.path and not package else model.name

    async with start_backend(model, resolved, options, policy.parse_special) as started:
        backend, repair, setup, tokenizer, why_not_onnx_runtime = started
        resolved = repair.resolved
        served = ServedModel(printable(name), resolved, backend, policy, package)
        encoder = PromptEncoder(served)
        limit = backend.max_input_tokens(is_causal(resolved.metadata))
        if not resolved.generates:
            limit = min(limit, launching.trained_context(resolved), options.context or limit)
        source = None if resolved.generates or resolved.source_is_base_model else resolved.source
        known = None if resolved.generates or tokenizer else resolved.known_vocabulary
        inputs = InputEncoder(served, encoder, tokenizer, source, limit, composes=bool(known and known.composes))
        service = setup.build(inputs) if setup else Generator(served, encoder)
        if why_not_onnx_runtime:
            _log.info("llama.cpp runs this model, because %s", why_not_onnx_runtime)
        if repair.patches:
            _log.info("corrected in the engine: %s", printable("; ".join(patch.shown for patch in repair.patches)))
        warn_of_what_remains(resolved, backend.info.profile)
        yield Session(served, inputs, service)
