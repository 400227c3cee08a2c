"""Middleware for every route: the API key, CORS, request limits, and cancellation when a client disconnects."""

import asyncio
import hmac
from collections.abc import Collection
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endmark.backends.errors import RequestError
from endmark.serve.http.bodies import MAX_BODY_BYTES, read_body, refuse_complex_json, too_large
from endmark.serve.http.errors import error_response
from endmark.serve.http.forwarding import is_page_file
from endmark.serve.http.responses import TRUNCATED_HEADER

HEALTH_PATHS = ("/health", "/v1/health")
# Large bodies share this memory budget. Small ones are exempt, so that large ones cannot lock them out.
_ALL_BODIES_BYTES = 4 * MAX_BODY_BYTES
_SMALL_BODY_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may use the server, and how many at once."""

    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    max_requests: int


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._held: dict[object, int] = {}
        """The size of each request's body."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        has_key, is_open = self._has_key(headers), not self._access.api_key
        try:
            if origin := headers.get("origin"):
                own_address = (scope.get("server") or [""])[0]
                is_welcome = is_trusted(origin, headers.get("host", ""), own_address, self._access.origins)
                if is_open and not is_welcome:
                    advice = "start the server with --allow-origin and that origin, or with --api-key"
                    raise RequestError(f"the web page at {origin[:200]} may not use this server; {advice}", status=403)
                # A browser's CORS preflight request never carries the API key.
                if scope["method"] == "OPTIONS":
                    return await _preflight(headers)(scope, receive, _readable_by(origin, send))
                if is_welcome or has_key:
                    send = _readable_by(origin, send)
            path = scope["path"]
            if scope["method"] in ("GET", "HEAD") and (path in HEALTH_PATHS or is_page_file(path)):
                return await self._app(scope, receive, send)
            if not (is_open or has_key):
                raise RequestError("the API key is missing or wrong", status=401)
            await self._in_the_queue(scope, headers, receive, send)
        except RequestError as refusal:
            await error_response(refusal, scope["path"])(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        key = (self._access.api_key or "").encode()
        return bool(key) and any(hmac.compare_digest(each.encode("latin-1"), key) for each in given)

    async def _in_the_queue(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large()
        if len(self._held) >= self._access.max_requests:
            raise RequestError("too many requests are waiting; try again shortly", status=429)
        place, has_started = object(), False
        self._held[place] = 0

        def record_size(size: int) -> None:
            self._held[place] = size
            if size > _SMALL_BODY_BYTES and sum(self._held.values()) > _ALL_BODIES_BYTES:
                raise RequestError("too many large requests are waiting; try again shortly", status=429)

        async def send_and_leave(message: Message) -> None:
            nonlocal has_started
            has_started = True
            # The client may send its next request as soon as the reply ends, before this call has returned.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._held.pop(place, None)
            await send(message)

        try:
            if (body := await read_body(receive, record_size)) is None:
                return
            # llama-server accepts JSON under any Content-Type, and users of curl rely on that.
            if not headers.get("content-type", "").startswith("multipart/"):
                refuse_complex_json(body)
                others = [entry for entry in scope["headers"] if entry[0] != b"content-type"]
                scope = {**scope, "headers": [*others, (b"content-type", b"application/json")]}
            await self._until_disconnect(scope, body, receive, send_and_leave)
        except asyncio.CancelledError:
            if not has_started:
                raise RequestError("the server is shutting down", status=503) from None
            raise
        finally:
            self._held.pop(place, None)

    async def _until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, unread.get, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            disconnect.cancel()
            await asyncio.wait((work, disconnect))
        if not work.cancelled():
            work.result()


def _preflight(headers: Headers) -> Response:
    granted = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "*"),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return Response(headers=granted)


def _readable_by(origin: str, send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            granted = {"Access-Control-Allow-Origin": origin, "Access-Control-Allow-Credentials": "true"}
            MutableHeaders(scope=message).update(
                granted | {"Access-Control-Expose-Headers": TRUNCATED_HEADER, "Vary": "Origin"}
            )
        await send(message)

    return send_with_headers


def is_trusted(origin: str, host: str, own_address: str, allowed: Collection[str]) -> bool:
    """Whether the web page at `origin` may use the server without an API key.

    `host` is the request's Host header. It counts only if it is an IP address, because a site can point its own name at
    this server (DNS rebinding).
    """
    if "*" in allowed or origin.lower() in allowed:
        return True
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    if page.scheme not in ("http", "https"):
        # A desktop app has a scheme of its own. "null" has none, and any site can send it from a sandboxed frame.
        return bool(page.scheme)
    name = page.hostname or ""
    if (number := _address(name)) is None:
        return name == "localhost" or name.endswith(".localhost")
    return number.is_loopback or number == _address(own_address) or page.netloc == host


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
