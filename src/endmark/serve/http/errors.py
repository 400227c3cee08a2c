"""Turns an error into the HTTP response that the clients of a route expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from endmark.backends.errors import EngineError, RequestError, error_document
from endmark.serve.generate.dialects.messages_reply import messages_error
from endmark.serve.generate.dialects.responses_reply import responses_error

# By the start of the path.
_DOCUMENTS = {"/v1/messages": messages_error, "/v1/responses": responses_error, "/responses": responses_error}


def error_response(error: EngineError, path: str) -> Response:
    document = next((document for start, document in _DOCUMENTS.items() if path.startswith(start)), error_document)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return Response(json.dumps(document(error)), error.status, headers, "application/json")


def refuse(request: Request, error: Exception) -> Response:
    response = error_response(_as_engine_error(error), request.scope["path"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _as_engine_error(error: Exception) -> EngineError:
    if isinstance(error, RequestValidationError):
        return _validation_error([{**entry, "loc": entry["loc"][1:]} for entry in error.errors()])
    if isinstance(error, ValidationError):  # From a Responses or Messages request that was converted to a chat.
        return _validation_error(error.errors())
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    return error if isinstance(error, EngineError) else RequestError("the body is nested too deeply")


def _validation_error(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    # Of the validation errors for a union type, the most deeply nested one is the most likely to help.
    deepest = max(errors, key=lambda entry: (len(entry["loc"]), not entry["type"].endswith("_type")))
    if deepest["type"] == "json_invalid":
        return RequestError(f"the body is not valid JSON at character {deepest['loc'][0]}: {deepest['ctx']['error']}")
    field = str(deepest["loc"][0]) if deepest["loc"] else None
    said = deepest["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if deepest["type"] == "missing" and len(deepest["loc"]) > 1:
        said = f"an entry lacks {deepest['loc'][-1]}"
    index = next((f" (at index {step})" for step in deepest["loc"] if isinstance(step, int)), "")
    return RequestError(f"{field or 'the body'}: {said}{index}", field)
