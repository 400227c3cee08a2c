"""Builds the FastAPI application, with its error handlers and status routes."""

import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from endmark.backends.errors import EngineError, RequestError
from endmark.contract.values import contract_document
from endmark.serve.http.forwarding import add_forwarded_routes
from endmark.serve.http.generation import add_generation_routes
from endmark.serve.http.guard import HEALTH_PATHS, Access, Guard, error_response
from endmark.serve.http.responses import respond
from endmark.serve.http.retrieval import add_retrieval_routes
from endmark.serve.session import Session

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused. The body is an OpenAI error object."},
    "5XX": {"description": "The engine is down. The body is an OpenAI error object."},
}


def _validation_error(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    # Of the validation errors for a union type, the most deeply nested one is the most likely to help.
    deepest = max(errors, key=lambda entry: (len(entry["loc"]), not entry["type"].endswith("_type")))
    field = str(deepest["loc"][0]) if deepest["loc"] and deepest["type"] != "json_invalid" else None
    said = deepest["msg"].removeprefix("Value error, ")
    if deepest["type"] == "missing" and len(deepest["loc"]) > 1:
        said = f"an entry lacks {deepest['loc'][-1]}"
    return RequestError(f"{field or 'the body'}: {said}", field)


def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(_validation_error([{**entry, "loc": entry["loc"][1:]} for entry in error.errors()]))
    if isinstance(error, ValidationError):  # From a Responses or Messages request that was converted to a chat.
        return error_response(_validation_error(error.errors()))
    if isinstance(error, HTTPException):
        response = error_response(RequestError(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(error if isinstance(error, EngineError) else RequestError("the body is nested too deeply"))


def make_app(session: Session, access: Access) -> Guard:
    app = FastAPI(title="endmark", version=version("endmark"), responses=_ERRORS, docs_url=None, redoc_url=None)
    for kind in (EngineError, RequestValidationError, ValidationError, HTTPException, RecursionError):
        app.add_exception_handler(kind, _refuse)
    add_generation_routes(app, session)
    add_retrieval_routes(app, session)
    _add_status_routes(app, session)
    add_forwarded_routes(app, session.served.engine)
    return Guard(app, access)


def _add_status_routes(app: FastAPI, session: Session) -> None:
    served, started = session.served, int(time.time())

    @app.get("/v1/models")
    @app.get("/models")
    async def models() -> Response:
        info = served.engine.info
        model = {"id": served.name, "object": "model", "created": started, "owned_by": "endmark"} | info.model_entry
        # llama-server lists it once more, for clients that were written for Ollama.
        abilities = ["completion", "multimodal"] if served.engine.takes_media else ["completion"]
        again = {"name": served.name, "model": served.name, "type": "model", "capabilities": abilities}
        return respond({"object": "list", "data": [model], "models": [again]})

    @app.get("/props")
    async def props() -> Response:
        own = {
            "model_alias": served.name,
            "kind": served.contract.kind,
            "contract": contract_document(served.contract.public()),
            "engine": served.engine.info.name,
            "ignore_eos_bans": sorted(served.all_stop_ids),
            "max_input_tokens": session.inputs.limit,
        }
        return respond(served.engine.info.props | own)

    async def health() -> Response:
        if not await served.engine.client.is_healthy():
            raise EngineError(503, "the engine is not ready")
        return respond({"status": "ok"})

    for path in HEALTH_PATHS:
        app.get(path)(health)
        app.head(path, include_in_schema=False)(health)
