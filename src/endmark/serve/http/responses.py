"""Turns JSON documents and event streams into HTTP responses."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endmark.backends.client import Json
from endmark.backends.engine import Slots
from endmark.backends.errors import EngineError, RequestError, error_document
from endmark.serve.generate.dialects.dialect import Dialect

TRUNCATED_HEADER = "X-Endmark-Truncated"
# The total time for which a client may stop reading its stream: while other requests wait, and at most.
_STALL_SECONDS = 2
_LONGEST_STALL_SECONDS = 600
_TICK_SECONDS = 0.25
# An idle engine rejects a bad request within this time, so the error can still have its own HTTP status.
_HEADERS_SECONDS = 1
_PING_SECONDS = 30
_PING = b":\n\n"


@dataclass(frozen=True)
class Framing:
    """How one API formats its server-sent events."""

    dialect: Dialect | None = None
    """For an API that names its events, and has events of its own for a failure."""
    closing: bytes = b""

    def event(self, document: Json) -> bytes:
        name = b"event: %s\n" % document["type"].encode() if self.dialect else b""
        return b"%sdata: %s\n\n" % (name, orjson.dumps(document))

    def failure(self, error: EngineError, is_mid_answer: bool) -> bytes:
        if is_mid_answer and not isinstance(error, RequestError):  # The engine had accepted the request.
            error = EngineError(max(error.status, 502), str(error), error.param, error.details)
        return b"".join(map(self.event, self.dialect.failure(error) if self.dialect else [error_document(error)]))


WITH_DONE, BARE = Framing(closing=b"data: [DONE]\n\n"), Framing()


@dataclass(frozen=True, kw_only=True)
class Streaming:
    framing: Framing
    slots: Slots
    ping_seconds: int | None
    """The seconds of silence after which an SSE comment keeps the connection alive. Below 1, none is sent."""
    will_be_accepted: Callable[[], Awaitable[bool]] | None
    """Says whether the engine will accept the request. It is called before a 200 is sent ahead of the first event."""


def respond_or_stream(result: Any, streaming: Streaming) -> Response:
    return _EventStream(result, streaming) if isinstance(result, AsyncGenerator) else respond(result)


def respond(result: Any) -> Response:
    return Response(orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")


class _EventStream(Response):
    def __init__(self, events: AsyncGenerator[Json, None], streaming: Streaming) -> None:
        super().__init__()
        self._events = events
        self._streaming = streaming
        self._sending = asyncio.Lock()
        self._last_sent: float | None = None
        """None until the headers are sent. Until then, an error can still have its own HTTP status."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A reply that is left unfinished has its connection closed.
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                watch = asyncio.create_task(self._give_up_on_a_stall(deadline))
                try:
                    await self._send_all(send)
                finally:
                    watch.cancel()

    async def _send_all(self, send: Send) -> None:
        framing, is_mid_answer = self._streaming.framing, False
        last, pings = framing.closing, asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await self._write(send, framing.event(event))
                    is_mid_answer = True
        except EngineError as error:
            if self._last_sent is None and not (framing.dialect and framing.dialect.refuses_in_a_stream(error)):
                raise
            last = framing.failure(error, is_mid_answer)
        finally:
            pings.cancel()
        await self._write(send, last, more=False)

    async def _write(self, send: Send, body: bytes, more: bool = True) -> None:
        async with self._sending:
            if self._last_sent is None:
                headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._last_sent = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})

    async def _keep_alive(self, send: Send) -> None:
        """Clients and proxies give up on a connection that is silent while a long prompt is processed."""
        await asyncio.sleep(_HEADERS_SECONDS)
        will_be_accepted, seconds = self._streaming.will_be_accepted, self._streaming.ping_seconds
        if self._last_sent is None and (will_be_accepted is None or await will_be_accepted()):
            await self._write(send, b"")
        seconds = _PING_SECONDS if seconds is None else seconds
        while seconds > 0:
            await asyncio.sleep(_TICK_SECONDS)
            if self._last_sent is not None and time.monotonic() - self._last_sent >= seconds:
                await self._write(send, _PING)

    async def _give_up_on_a_stall(self, deadline: asyncio.Timeout) -> None:
        """Closes a stream whose client has stopped reading.

        Only then, with all buffers full, is `_sending` seen locked.
        """
        stalled, slots = 0.0, self._streaming.slots
        while not self._sending.locked() or stalled < (_STALL_SECONDS if slots.waiting else _LONGEST_STALL_SECONDS):
            await asyncio.sleep(_TICK_SECONDS)
            if self._sending.locked():
                stalled += _TICK_SECONDS
        deadline.reschedule(0)
