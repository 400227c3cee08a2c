"""The routes for vectors, scores and tokens."""

import logging
from typing import Any, Literal

from fastapi import FastAPI, Response

from endmark.errors import UsageError
from endmark.serve.errors import Refusal
from endmark.serve.http.responses import TRUNCATED_HEADER, respond
from endmark.serve.retrieve import describing, requests, tokens
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.reranking import Reranker
from endmark.serve.retrieve.truncation import Room
from endmark.serve.session import Session

_log = logging.getLogger("endmark")
# What TEI's and Cohere's APIs do unless asked otherwise: they truncate, and give a score from 0 to 1.
_TEI_EMBEDDING = {"truncate": True, "normalize": True}
_TEI_AND_COHERE_RERANKING = {"truncate": True, "raw_scores": False}


class _Replies:
    """Tells of truncated inputs: the client each time, and the operator once."""

    def __init__(self) -> None:
        self._has_logged = False

    def of(self, document: Any, room: Room) -> Response:
        response = respond(document)
        if room.truncated:
            response.headers[TRUNCATED_HEADER] = f"inputs={len(room.truncated)}, max_tokens={room.tokens}"
            if not self._has_logged:
                _log.info("an input was truncated to %d tokens; such replies have %s", room.tokens, TRUNCATED_HEADER)
                self._has_logged = True
        return response


def add_retrieval_routes(app: FastAPI, session: Session) -> None:
    _announce(session)
    replies = _Replies()
    _add_embedding_routes(app, session, replies)
    _add_reranking_routes(app, session, replies)
    _add_token_routes(app, session)

    @app.get("/info")
    async def info() -> Response:
        if not isinstance(session.service, Embedder | Reranker):
            raise Refusal("/info describes only an embedder or reranker; see /props", status=404)
        return respond(describing.info(session.service))


def _announce(session: Session) -> None:
    service, policy = session.service, session.served.policy
    if (policy.query_prompt or policy.document_prompt) and not isinstance(service, Embedder):
        kind = session.served.contract.kind
        raise UsageError(f"--query-prompt and --document-prompt are for embedders, and this model's kind is {kind}")
    if isinstance(service, Embedder | Reranker):
        for remark in describing.remarks(service):
            _log.info("%s", remark)


def _add_embedding_routes(app: FastAPI, session: Session, replies: _Replies) -> None:
    async def reply(request: requests.Embedding, dialect: Literal["openai", "native", "tei"]) -> Response:
        embedder, room = session.able(Embedder, "embed"), session.inputs.room(request, request.task)
        return replies.of(await embedder.reply(request, room, dialect), room)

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


def _add_reranking_routes(app: FastAPI, session: Session, replies: _Replies) -> None:
    def reranker() -> Reranker:
        return session.able(Reranker, "rerank")  # type: ignore[type-abstract]

    @app.post("/rerank")
    @app.post("/reranking")
    @app.post("/v1/reranking")
    @app.post("/v1/rerank")
    async def rerank(request: requests.Rerank) -> Response:
        if request.texts:
            request = request.with_defaults(**_TEI_AND_COHERE_RERANKING)
        room = session.inputs.room(request)
        return replies.of(await reranker().reply(request, room), room)

    @app.post("/v2/rerank")
    async def cohere_rerank(request: requests.Rerank) -> Response:
        request = request.with_defaults(**_TEI_AND_COHERE_RERANKING)
        room = session.inputs.room(request)
        return replies.of(await reranker().cohere_reply(request, room), room)


def _add_token_routes(app: FastAPI, session: Session) -> None:
    @app.post("/tokenize")
    async def tokenize(request: requests.Tokenize) -> Response:
        return respond(await tokens.tokenize(session.inputs, request))

    @app.post("/detokenize")
    async def detokenize(request: requests.Detokenize) -> Response:
        return respond(await tokens.detokenize(session.inputs, request))
