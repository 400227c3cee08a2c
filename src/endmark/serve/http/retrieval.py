"""The routes for embeddings, reranking and tokenization."""

import logging
from typing import Any, Literal

from fastapi import FastAPI, Response

from endmark.backends.errors import RequestError
from endmark.errors import UsageError
from endmark.serve.http.responses import TRUNCATED_HEADER, respond
from endmark.serve.retrieve import model_info, requests, tokens
from endmark.serve.retrieve.admission import Admission
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.reranking import Reranker
from endmark.serve.retrieve.truncation import TokenBudget
from endmark.serve.session import Session

_log = logging.getLogger("endmark")
# The defaults of Text Embeddings Inference (TEI) and Cohere: truncate long inputs, and score from 0 to 1.
_TEI_EMBEDDING = {"truncate": True, "normalize": True}
_TEI_AND_COHERE_RERANKING = {"truncate": True, "raw_scores": False}


class _Replies:
    """Reports truncated inputs: to the client in a header each time, and to the operator's log once."""

    def __init__(self) -> None:
        self._has_logged = False

    def of(self, document: Any, budget: TokenBudget) -> Response:
        response = respond(document)
        if budget.truncated:
            response.headers[TRUNCATED_HEADER] = f"inputs={len(budget.truncated)}, max_tokens={budget.tokens}"
            if not self._has_logged:
                _log.info("an input was truncated to %d tokens; such replies have %s", budget.tokens, TRUNCATED_HEADER)
                self._has_logged = True
        return response


def add_retrieval_routes(app: FastAPI, session: Session) -> None:
    _announce(session)
    replies, admission = _Replies(), Admission(session.inputs.limit)
    _add_embedding_routes(app, session, replies, admission)
    _add_reranking_routes(app, session, replies, admission)
    _add_token_routes(app, session)

    @app.get("/info")
    async def info() -> Response:
        if not isinstance(session.service, Embedder | Reranker):
            raise RequestError("/info describes only an embedder or reranker; see /props", status=404)
        return respond(model_info.info(session.service))


def _announce(session: Session) -> None:
    service, policy = session.service, session.served.policy
    if (policy.query_prompt or policy.document_prompt) and not isinstance(service, Embedder):
        kind = session.served.contract.kind
        raise UsageError(f"--query-prompt and --document-prompt are for embedders, and this model's kind is {kind}")
    if isinstance(service, Embedder | Reranker):
        for remark in model_info.startup_notes(service):
            _log.info("%s", remark)


def _add_embedding_routes(app: FastAPI, session: Session, replies: _Replies, admission: Admission) -> None:
    async def reply(request: requests.Embedding, dialect: Literal["openai", "native", "tei"]) -> Response:
        embedder, budget = session.service_for(Embedder, "embed"), session.inputs.budget(request, request.task)
        if dialect != "native":
            request.refuse_numbers_among_texts()
        async with admission.turn(request.lengths):
            return replies.of(await embedder.reply(request, budget, dialect), budget)

    @app.post("/v1/embeddings")
    async def embeddings(request: requests.Embedding) -> Response:
        return await reply(request, "openai")

    @app.post("/embedding")
    @app.post("/embeddings")
    async def native_embedding(request: requests.Embedding) -> Response:
        return await reply(request, "native")

    @app.post("/embed")
    async def tei_embedding(request: requests.Embedding) -> Response:
        return await reply(request.with_defaults(**_TEI_EMBEDDING), "tei")


def _add_reranking_routes(app: FastAPI, session: Session, replies: _Replies, admission: Admission) -> None:
    async def reply(request: requests.Rerank, dialect: Literal["jina or tei", "cohere"]) -> Response:
        reranker = session.service_for(Reranker, "rerank")  # type: ignore[type-abstract]
        answer = reranker.cohere_reply if dialect == "cohere" else reranker.reply
        budget = session.inputs.budget(request)
        async with admission.turn(request.lengths):
            return replies.of(await answer(request, budget), budget)

    @app.post("/rerank")
    @app.post("/reranking")
    @app.post("/v1/reranking")
    @app.post("/v1/rerank")
    async def rerank(request: requests.Rerank) -> Response:
        if request.texts:
            request = request.with_defaults(**_TEI_AND_COHERE_RERANKING)
        return await reply(request, "jina or tei")

    @app.post("/v2/rerank")
    async def cohere_rerank(request: requests.Rerank) -> Response:
        return await reply(request.with_defaults(**_TEI_AND_COHERE_RERANKING), "cohere")


def _add_token_routes(app: FastAPI, session: Session) -> None:
    @app.post("/tokenize")
    async def tokenize(request: requests.Tokenize) -> Response:
        return respond(await tokens.tokenize(session.inputs, request))

    @app.post("/detokenize")
    async def detokenize(request: requests.Detokenize) -> Response:
        return respond(await tokens.detokenize(session.inputs, request))
