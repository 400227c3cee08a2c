"""HTTP calls to a running engine."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlencode

import aiohttp

from endmark.backends.errors import EngineError, error_from_response
from endmark.errors import UsageError

Json: TypeAlias = dict[str, Any]

_HEALTH_SECONDS = 3
_FILE_SECONDS = 30


class RawResponse(NamedTuple):
    """An engine's HTTP response, unparsed."""

    status: int
    headers: Mapping[str, str]
    body: bytes


def _no_answer(error: Exception) -> EngineError:
    return EngineError(502, f"the engine does not answer: {str(error) or type(error).__name__}")


def _parsed(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise EngineError(502, "the engine's reply is not JSON") from error


@dataclass(eq=False)
class PendingRequest:
    prompt_bytes: int
    """The request's size, an upper bound on its prompt's token count. It is 0 once generation has begun."""


class Workload:
    """The requests that an engine is working on, and those that we have cancelled. The watchdog reads it."""

    def __init__(self) -> None:
        self.awaited: set[PendingRequest] = set()
        self.cancelled_at: float | None = None
        """The time of the last cancellation, or None if the engine has since been seen to stop."""
        self._cancelled_prompt_bytes = 0

    @contextmanager
    def task(self, size: int) -> Iterator[PendingRequest]:
        self.awaited.add(task := PendingRequest(size))
        try:
            yield task
        except BaseException as error:
            if not isinstance(error, Exception):  # A cancellation, or a generator that is closed.
                self.cancelled_at = time.monotonic()
                self._cancelled_prompt_bytes += task.prompt_bytes
            raise
        finally:
            self.awaited.remove(task)

    @property
    def prompt_bytes(self) -> int:
        """The total size of the prompts that the engine may still be processing."""
        return self._cancelled_prompt_bytes + sum(task.prompt_bytes for task in self.awaited)

    def forget_cancellations(self) -> None:
        self.cancelled_at, self._cancelled_prompt_bytes = None, 0


class Client:
    """An HTTP client for one engine. It keeps track of the requests that are in flight."""

    def __init__(self, url: str, key: str | None, connections: int | None = None, timeout: float | None = None) -> None:
        if url and not re.fullmatch(r"https?://[^\s@/]+(/\S*)?", url):
            raise UsageError("a server's address must be http://HOST:PORT or https://HOST, without a password")
        if key and not (key.isascii() and key.isprintable()):
            raise UsageError("an API key must be printable ASCII")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.routed_model: str | None = None
        """For a llama-server in router mode: the model that every call must name."""
        self._headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        # aiohttp, because httpx adds two milliseconds to each call. The keep-alive is short because an idle connection
        # occupies one of llama-server's few threads, and llama-server drops it after five seconds.
        pool = aiohttp.TCPConnector(limit=connections or 0, keepalive_timeout=2)
        limits = aiohttp.ClientTimeout(timeout, sock_connect=10)
        self._pooled = aiohttp.ClientSession(connector=pool, timeout=limits)
        self._fresh = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=limits)
        # Each of these takes one more of the engine's threads.
        self._relaying, self._fetching_a_file = asyncio.Semaphore(2), asyncio.Semaphore(2)
        self._health: asyncio.Task[bool] | None = None
        self.workload = Workload()

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    aclose = close

    async def _send(self, path: str, content: bytes | None, streams: bool) -> aiohttp.ClientResponse:
        # llama-server closes the connection after a stream, though its headers offer to keep it.
        headers = self._headers | ({"Connection": "close"} if streams else {})
        method, url = "GET" if content is None else "POST", self.url + path
        if self.routed_model and content is None:
            url += "?" + urlencode({"model": self.routed_model})
        try:
            return await self._pooled.request(method, url, data=content, headers=headers, allow_redirects=False)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            # The engine had closed this keep-alive connection, and may have closed the others in the pool too.
            return await self._fresh.request(method, url, data=content, headers=headers, allow_redirects=False)

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: Json | None, streams: bool
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, PendingRequest]]:
        if self.routed_model and body is not None:
            body = body | {"model": self.routed_model}
        try:
            content = None if body is None else json.dumps(body, allow_nan=False).encode()
        except ValueError as error:
            raise EngineError(400, "the request contains a number that is not finite") from error
        try:
            with self.workload.task(len(content or b"")) as task:
                # Leaving before the end of the body closes the connection.
                async with await self._send(path, content, streams) as response:
                    if response.status != 200:
                        text = await response.read()
                        raise error_from_response(
                            response.status, _parsed(text) if text.startswith(b"{") else text[:200]
                        )
                    yield response, task
        except (aiohttp.ClientError, OSError) as error:
            raise _no_answer(error) from error

    async def relay(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: bytes = b"",
        content_type: str = "application/json",
    ) -> RawResponse:
        """Forwards a request, and returns the response unchanged, whatever its status."""
        if self.routed_model:
            query = {**query, "model": self.routed_model}
            body = body and self._for_the_routed_model(body)
        headers = self._headers | {"Content-Type": content_type}
        async with self._relaying:
            with self.workload.task(len(body)):
                return await self._fetch(method, path, params=query, data=body or None, headers=headers)

    def _for_the_routed_model(self, body: bytes) -> bytes:
        try:
            return json.dumps(json.loads(body) | {"model": self.routed_model}).encode()
        except (ValueError, TypeError) as error:
            raise EngineError(400, "through a router, the body must be a JSON object") from error

    async def public_file(self, path: str) -> RawResponse:
        """Fetches a file without our API key, so that the engine returns only what is public."""
        async with self._fetching_a_file:
            return await self._fetch("GET", path, timeout=aiohttp.ClientTimeout(_FILE_SECONDS))

    async def metrics(self) -> str:
        """Never queues behind other calls."""
        return (await self._fetch("GET", "/metrics", headers=self._headers)).body.decode(errors="replace")

    async def is_healthy(self) -> bool:
        """Has a timeout, and never queues behind other calls. Concurrent callers share one health request."""
        if self._health is None or self._health.done():
            self._health = asyncio.create_task(self._answers_health())
        return await asyncio.shield(self._health)

    async def _answers_health(self) -> bool:
        try:
            limit = aiohttp.ClientTimeout(_HEALTH_SECONDS)
            return (await self._fetch("GET", "/health", headers=self._headers, timeout=limit)).status == 200
        except EngineError:
            return False

    async def _fetch(self, method: str, path: str, **options: Any) -> RawResponse:
        try:
            async with self._fresh.request(method, self.url + path, allow_redirects=False, **options) as response:
                return RawResponse(response.status, response.headers, await response.read())
        except (aiohttp.ClientError, OSError) as error:
            raise _no_answer(error) from error

    async def call(self, path: str, body: Json | None = None) -> Any:
        async with self._exchange(path, body, streams=False) as (response, _):
            return _parsed(await response.read() or b"null")

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """Yields the server-sent events of a stream.

        Closing the generator disconnects, which cancels the generation.
        """
        async with self._exchange(path, body, streams=True) as (response, task):
            pending = b""
            # Split as bytes: as text, a line separator inside a token would end the line.
            async for chunk in response.content.iter_any():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    field, _, data = line.strip().partition(b": ")
                    if data == b"[DONE]" or field not in (b"data", b"error"):
                        continue
                    event = _parsed(data)
                    if field == b"error" or "error" in event:
                        raise error_from_response(500, event)
                    if "prompt_progress" not in event:
                        task.prompt_bytes = 0
                    yield event
