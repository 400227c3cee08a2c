"""Puts a model, its engine and the services on top of them together."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from endmark.backends.connect import chosen_backend, connect
from endmark.backends.settings import EngineOptions
from endmark.checks.kind import is_causal
from endmark.checks.model import ResolvedModel
from endmark.errors import SourceInPlaceOfGguf, UsageError
from endmark.locate.loader import LocatedModel, local_path
from endmark.serve import launching
from endmark.serve.encoding import Encoder
from endmark.serve.errors import Refusal
from endmark.serve.generate.generating import Generator
from endmark.serve.repairing import Repaired, repaired, warn_of_what_remains
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.inputs import Inputs
from endmark.serve.retrieve.reranking import Reranker
from endmark.serve.retrieve.setup import retriever_setup
from endmark.serve.retrieve.weights.hf_tokenizer import trusted_source_tokenizer
from endmark.serve.retrieve.weights.wordpiece import wordpiece_tokenizer
from endmark.serve.served_model import Policy, Served
from endmark.text import printable

_Service = TypeVar("_Service")
_log = logging.getLogger("endmark")


@dataclass
class Session:
    served: Served
    inputs: Inputs
    service: Generator | Embedder | Reranker

    def able(self, kind: type[_Service], action: str) -> _Service:
        """The service, if it is of the kind that a request needs."""
        if not isinstance(self.service, kind):
            raise Refusal(f"this model is of the kind {self.served.contract.kind}, so it cannot {action}")
        return self.service


def _refuse_unusable_template(resolved: ResolvedModel, is_upstream: bool) -> None:
    if not (resolved.facts.has_chosen_template or resolved.facts.lenient):
        return
    flag = "--template" if resolved.facts.has_chosen_template else "--lenient"
    if not resolved.generates:
        raise UsageError(f"{flag} is for a model that generates, and this model's kind is {resolved.kind}")
    if is_upstream:
        advice = f"leave out --upstream, or start the upstream on a file that `fix` has repaired with {flag}"
        raise UsageError(
            f"{flag} cannot be combined with --upstream, which renders chats by its own template; {advice}"
        )


@asynccontextmanager
async def open_session(model: LocatedModel, options: EngineOptions, policy: Policy) -> AsyncIterator[Session]:
    resolved, backend = ResolvedModel(model.loaded), chosen_backend(options)
    if model.location is None:
        raise SourceInPlaceOfGguf(model.name)
    _refuse_unusable_template(resolved, is_upstream=backend is None)
    package = model.location.ollama
    name = PurePath(model.name).name if model.location.path and not package else model.name
    cure = repaired(model, resolved, backend) if backend else Repaired(model, resolved)
    model, resolved = cure.model, cure.resolved
    path = local_path(model) if backend else None
    tokenizer = None if resolved.generates else trusted_source_tokenizer(resolved, policy.parse_special)
    setup = None if resolved.generates else retriever_setup(model, resolved, is_upstream=backend is None)
    launch = None
    if backend and path:
        pooling, copy = (setup.pooling, setup.copy) if setup else (None, None)
        launch = launching.launch_for(resolved, backend, copy or path, options, pooling, cure.overrides)

    async with connect(resolved, options, launch, model.name) as engine:
        served = Served(printable(name), resolved, engine, policy, package)
        encoder = Encoder(served)
        limit = engine.survey.context - (is_causal(resolved.metadata) and not engine.reads_source)
        if not resolved.generates:
            limit = min(limit, launching.trained_context(resolved), options.context or limit)
        if not (resolved.generates or tokenizer or engine.reads_source):
            tokenizer = wordpiece_tokenizer(resolved, policy.parse_special)
        source = None if resolved.generates or resolved.source_is_a_parent else resolved.source
        known = None if resolved.generates or tokenizer else resolved.facts.known_vocabulary
        inputs = Inputs(served, encoder, tokenizer, source, limit, composes=bool(known and known.composes))
        service = setup.build(inputs) if setup else Generator(served, encoder)
        if cure.edits:
            _log.info("corrected in the engine: %s", printable("; ".join(edit.shown for edit in cure.edits)))
        warn_of_what_remains(resolved, engine.survey.profile)
        yield Session(served, inputs, service)
