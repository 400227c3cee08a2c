"""Puts a model, its engine and the services on top of them together."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from endmark.backends.connect import chosen_backend, connect
from endmark.backends.settings import EngineOptions
from endmark.errors import SourceInPlaceOfGguf, UsageError
from endmark.read.models import Model, local_path
from endmark.resolve.case import Case
from endmark.resolve.kind import is_causal
from endmark.serve import launching
from endmark.serve.encoding import Encoder
from endmark.serve.errors import Refusal
from endmark.serve.generate.generating import Generator
from endmark.serve.repairing import Repaired, repaired, warn_of_what_remains
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.inputs import Inputs
from endmark.serve.retrieve.reranking import Reranker
from endmark.serve.retrieve.setup import retriever_setup
from endmark.serve.retrieve.weights.tokenizer import trusted_source_tokenizer
from endmark.serve.retrieve.weights.wordpiece import wordpiece_tokenizer
from endmark.serve.served import Policy, Served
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


def _refuse_unusable_template(case: Case, is_upstream: bool) -> None:
    if not (case.facts.has_chosen_template or case.facts.lenient):
        return
    flag = "--template" if case.facts.has_chosen_template else "--lenient"
    if not case.generates:
        raise UsageError(f"{flag} is for a model that generates, and this model's kind is {case.kind}")
    if is_upstream:
        advice = f"leave out --upstream, or start the upstream on a file that `fix` has repaired with {flag}"
        raise UsageError(
            f"{flag} cannot be combined with --upstream, which renders chats by its own template; {advice}"
        )


@asynccontextmanager
async def open_session(model: Model, options: EngineOptions, policy: Policy) -> AsyncIterator[Session]:
    case, backend = Case(model.reading), chosen_backend(options)
    if model.location is None:
        raise SourceInPlaceOfGguf(model.name)
    _refuse_unusable_template(case, is_upstream=backend is None)
    package = model.location.ollama
    name = PurePath(model.name).name if model.location.path and not package else model.name
    cure = repaired(model, case, backend) if backend else Repaired(model, case)
    model, case = cure.model, cure.case
    path = local_path(model) if backend else None
    tokenizer = None if case.generates else trusted_source_tokenizer(case, policy.parse_special)
    setup = None if case.generates else retriever_setup(model, case, is_upstream=backend is None)
    launch = None
    if backend and path:
        pooling, copy = (setup.pooling, setup.copy) if setup else (None, None)
        launch = launching.launch_for(case, backend, copy or path, options, pooling, cure.overrides)

    async with connect(case, options, launch, model.name) as engine:
        served = Served(printable(name), case, engine, policy, package)
        encoder = Encoder(served)
        limit = engine.survey.context - (is_causal(case.metadata) and not engine.reads_source)
        if not case.generates:
            limit = min(limit, launching.trained_context(case), options.context or limit)
        if not (case.generates or tokenizer or engine.reads_source):
            tokenizer = wordpiece_tokenizer(case, policy.parse_special)
        source = None if case.generates or case.source_is_a_parent else case.source
        known = None if case.generates or tokenizer else case.facts.known_vocabulary
        inputs = Inputs(served, encoder, tokenizer, source, limit, composes=bool(known and known.composes))
        service = setup.build(inputs) if setup else Generator(served, encoder)
        if cure.edits:
            _log.info("corrected in the engine: %s", printable("; ".join(edit.shown for edit in cure.edits)))
        warn_of_what_remains(case, engine.survey.profile)
        yield Session(served, inputs, service)
