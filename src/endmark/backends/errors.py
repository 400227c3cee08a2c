"""The errors of an HTTP request, ours and the engine's, and their form as an OpenAI error object."""

import re
from typing import Any

from endmark.errors import EndmarkError

# llama-server also returns 500 for many bad requests. These messages mark the failures that are really its own.
_ENGINES_OWN_FAILURE = re.compile(r"compute error|failed to decode|invalid input batch|context size has been", re.I)

_CONTEXT_TYPE = "exceed_context_size_error"
_CONTEXT_IN_WORDS = "maximum context length is"  # vLLM's error has no type of its own.

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
}


class EngineError(EndmarkError):
    """The engine rejected a request, or failed. `status` is the HTTP status to return to our own client."""

    def __init__(
        self, status: int, message: str, param: str | None = None, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message[:2000])
        self.status = status
        self.param = param
        self.details = details or {}
        """The error object's `type` and extra fields, which clients act on."""

    @property
    def exceeds_context(self) -> bool:
        return self.details.get("type") == _CONTEXT_TYPE or _CONTEXT_IN_WORDS in str(self)


class RequestError(EngineError):
    """endmark itself rejects the request, because it is invalid or a part of it would be lost."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(status, message, param)


class ContextLengthExceeded(RequestError):
    """Has llama-server's error type and fields, which tell an agent to shorten its history."""

    def __init__(self, message: str, tokens: int, context: int) -> None:
        super().__init__(message, "prompt")
        self.details = {"type": _CONTEXT_TYPE, "n_prompt_tokens": tokens, "n_ctx": context}


def error_from_response(status: int, body: Any) -> EngineError:
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message = str(fields.get("message", error))
    details = {name: value for name, value in fields.items() if name not in ("message", "code", "object")}
    if status in (429, 503):
        return EngineError(status, f"the engine is not ready: {message}", details=details)
    if status not in (400, 413, 422, 500, 501) or _ENGINES_OWN_FAILURE.search(message):
        return EngineError(502, f"the engine failed with HTTP {status}: {message}")
    if details.get("type") == "server_error":
        del details["type"]
    return EngineError(501 if status == 501 else 400, message, details=details)


def error_document(error: EngineError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.status} | error.details}
