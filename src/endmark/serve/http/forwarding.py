"""Forwards the engine's routes that have nothing to do with tokens, and its chat page."""

import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor

from endmark.backends.backend import Backend
from endmark.backends.client import RawResponse
from endmark.backends.engine import Engine
from endmark.backends.errors import RequestError


@dataclass(frozen=True)
class _Forwarded:
    method: str
    path: str
    query: tuple[str, ...] = ()
    """The query parameters that are forwarded."""
    computes: bool = False


# Not here, on purpose: /tools and /cors-proxy, which would run commands and fetch addresses behind our key.
_FORWARDED = (
    _Forwarded("GET", "/metrics"),
    _Forwarded("GET", "/slots", ("fail_on_no_slot",)),
    _Forwarded("POST", "/slots/{slot}", ("action",)),
    _Forwarded("GET", "/lora-adapters"),
    _Forwarded("POST", "/lora-adapters"),
    _Forwarded("POST", "/props"),
    _Forwarded("POST", "/v1/chat/completions/control"),
    _Forwarded("POST", "/v1/audio/transcriptions", computes=True),
    _Forwarded("POST", "/audio/transcriptions", computes=True),
)
_HEADERS = (
    *("content-type", "cache-control", "process-start-time-unix"),
    *("cross-origin-embedder-policy", "cross-origin-opener-policy"),
)
# No API route has one of these extensions, and no path segment can be `..` or contain a percent escape.
_PAGE_FILE = (
    r"(?:(?:[A-Za-z0-9_-][A-Za-z0-9_.-]*/)*[A-Za-z0-9_-][A-Za-z0-9_.-]*"
    r"\.(?:html|js|mjs|css|svg|png|ico|woff2?|ttf|wasm|webmanifest)|_app/version\.json|build\.json)?"
)


class _PageFile(StringConvertor):
    regex = _PAGE_FILE


register_url_convertor("page_file", _PageFile())


def is_page_file(path: str) -> bool:
    return re.fullmatch(f"/{_PAGE_FILE}", path) is not None


def add_forwarded_routes(app: FastAPI, backend: Backend) -> None:
    for route in _FORWARDED:
        app.add_route(route.path.replace("{slot}", "{slot:int}"), _forwarder(route, backend), [route.method])

    async def page(request: Request) -> Response:
        path = "/" + request.path_params["file"]
        relayed = await backend.client.public_file(path) if isinstance(backend, Engine) else None
        if relayed is None or relayed.status != 200:
            raise RequestError("the engine has no such page", status=404)
        return _response(relayed)

    app.add_route("/{file:page_file}", page, ["GET"])


def _forwarder(route: _Forwarded, backend: Backend) -> Callable[[Request], Awaitable[Response]]:
    async def forward(request: Request) -> Response:
        if not isinstance(backend, Engine):
            advice = "start the server with --backend embedded or --backend llama-server"
            raise RequestError(
                f"{backend.info.name} has no {route.method} {route.path}; for that, {advice}", status=501
            )
        # The path comes from the table, and Content-Type is the only client header that is forwarded.
        path = route.path.format(**request.path_params)
        query = {name: request.query_params[name] for name in route.query if name in request.query_params}
        body, content_type = await request.body(), request.headers["content-type"]
        async with backend.slot if route.computes else nullcontext():
            return _response(await backend.client.relay(route.method, path, query, body, content_type))

    return forward


def _response(relayed: RawResponse) -> Response:
    headers = {name: relayed.headers[name] for name in _HEADERS if name in relayed.headers}
    return Response(relayed.body, relayed.status, headers)
