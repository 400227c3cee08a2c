"""Builds the FastAPI application, with its error handlers and status routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from endmark.backends.errors import EngineError
from endmark.contract.values import contract_document
from endmark.serve.http.errors import refuse
from endmark.serve.http.forwarding import add_forwarded_routes
from endmark.serve.http.generation import add_generation_routes
from endmark.serve.http.guard import HEALTH_PATHS, Access, Guard
from endmark.serve.http.responses import respond
from endmark.serve.http.retrieval import add_retrieval_routes
from endmark.serve.session import Session

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused. The body is an OpenAI error object."},
    "5XX": {"description": "The engine is down. The body is an OpenAI error object."},
}


def make_app(session: Session, access: Access) -> Guard:
    app = FastAPI(title="endmark", version=version("endmark"), responses=_ERRORS, docs_url=None, redoc_url=None)
    for kind in (EngineError, RequestValidationError, ValidationError, HTTPException, RecursionError):
        app.add_exception_handler(kind, refuse)
    add_generation_routes(app, session)
    add_retrieval_routes(app, session)
    _add_status_routes(app, session)
    add_forwarded_routes(app, session.served.backend)
    return Guard(app, access)


def _add_status_routes(app: FastAPI, session: Session) -> None:
    served, started = session.served, int(time.time())

    @app.get("/v1/models")
    @app.get("/models")
    async def models() -> Response:
        info = served.backend.info
        model = {"id": served.name, "object": "model", "created": started, "owned_by": "endmark"} | info.model_entry
        # llama-server lists it once more, for clients that were written for Ollama.
        abilities = ["completion", "multimodal"] if served.backend.takes_media else ["completion"]
        again = {"name": served.name, "model": served.name, "type": "model", "capabilities": abilities}
        return respond({"object": "list", "data": [model], "models": [again]})

    @app.get("/props")
    async def props() -> Response:
        own = {
            "model_alias": served.name,
            "kind": served.contract.kind,
            "contract": contract_document(served.contract.public()),
            "engine": served.backend.info.name,
            "ignore_eos_bans": sorted(served.all_stop_ids),
            "max_input_tokens": session.inputs.limit,
        }
        return respond(served.backend.info.props | own)

    async def health() -> Response:
        if not await served.backend.is_healthy():
            raise EngineError(503, "the engine is not ready")
        return respond({"status": "ok"})

    for path in HEALTH_PATHS:
        app.get(path)(health)
        app.head(path, include_in_schema=False)(health)
