"""Documents and event streams as HTTP responses."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from endmark.backends.client import EngineError, Json
from endmark.backends.engine import Slots
from endmark.serve.errors import error_document

TRUNCATED_HEADER = "X-Endmark-Truncated"
# How long, in all, a stream may stand still for its reader: while others wait for the engine, and in any case.
_STALL_SECONDS = 2
_LONGEST_STALL_SECONDS = 600
_TICK_SECONDS = 0.25


@dataclass(frozen=True)
class Framing:
    names_events: bool = False
    closing: bytes = b""

    def event(self, document: Json) -> bytes:
        name = b"event: %s\n" % document["type"].encode() if self.names_events else b""
        return b"%sdata: %s\n\n" % (name, orjson.dumps(document))

    def failure(self, error: EngineError) -> bytes:
        document = error_document(EngineError(max(error.status, 502), str(error), error.param, error.details))
        return self.event({"type": "error", **document} if self.names_events else document)


WITH_DONE, BARE, NAMED = Framing(closing=b"data: [DONE]\n\n"), Framing(), Framing(names_events=True)


def respond(result: Any, framing: Framing = WITH_DONE, slots: Slots | None = None) -> Response:
    if isinstance(result, AsyncGenerator):
        return _EventStream(result, framing, slots or Slots())
    return Response(orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")


class _EventStream(Response):
    def __init__(self, events: AsyncGenerator[Json, None], framing: Framing, slots: Slots) -> None:
        super().__init__()
        self._events = events
        self._framing = framing
        self._slots = slots
        self._is_sending = False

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
        async def watched(message: Message) -> None:
            self._is_sending = True
            await send(message)
            self._is_sending = False

        async def write(body: bytes, more: bool = True) -> None:
            await watched({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._events) as events:
            # Until the first event, a failure can still have a status of its own.
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await watched({"type": "http.response.start", "status": 200, "headers": headers})
            await write(self._framing.event(first))
            last = self._framing.closing
            try:
                async for event in events:
                    await write(self._framing.event(event))
            except EngineError as error:
                last = self._framing.failure(error)
        await write(last, more=False)

    async def _give_up_on_a_stall(self, deadline: asyncio.Timeout) -> None:
        """Sending lets other tasks run only when the client has stopped reading and all buffers are full."""
        stalled = 0.0
        while not self._is_sending or stalled < (_STALL_SECONDS if self._slots.waiting else _LONGEST_STALL_SECONDS):
            await asyncio.sleep(_TICK_SECONDS)
            if self._is_sending:
                stalled += _TICK_SECONDS
        deadline.reschedule(0)
