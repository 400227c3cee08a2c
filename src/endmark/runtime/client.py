"""Calls to a running llama-server or vLLM."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeAlias

import httpx

from endmark.errors import EndmarkError

Json: TypeAlias = dict[str, Any]

# llama-server answers 500 for much that is the request's fault. These are the failures that are its own.
_ENGINES_OWN_FAILURE = re.compile(r"compute error|failed to decode|invalid input batch|context size has been", re.I)


class EngineError(EndmarkError):
    """The engine refused a request, or failed. `status` is the one to give our own client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message[:2000])
        self.status = status


def _refusal(status: int, body: Any) -> EngineError:
    error = body.get("error", body) if isinstance(body, dict) else body
    message = str(error.get("message", error) if isinstance(error, dict) else error)
    if status in (429, 503):
        return EngineError(status, f"the engine is not ready: {message}")
    if status in (400, 413, 422, 500, 501) and not _ENGINES_OWN_FAILURE.search(message):
        return EngineError(400, message)
    return EngineError(502, f"the engine failed with HTTP {status}: {message}")


def _parsed(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise EngineError(502, "the engine's reply is not JSON") from error


class Client:
    def __init__(self, url: str, key: str | None, connections: int | None = None, timeout: float | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.flavour: Literal["llama.cpp", "vllm"] = "llama.cpp"
        self._http = httpx.AsyncClient(
            headers={"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})},
            timeout=httpx.Timeout(timeout, connect=10),
            # An idle connection holds one of llama-server's few threads, and it drops one after five seconds.
            limits=httpx.Limits(max_connections=connections, max_keepalive_connections=connections, keepalive_expiry=2),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def _exchange(self, path: str, body: Json | None) -> AsyncIterator[httpx.Response]:
        try:
            content = None if body is None else json.dumps(body, allow_nan=False).encode()
        except ValueError as error:
            raise EngineError(400, "the request holds a number that is not finite") from error
        try:
            request = self._http.build_request("GET" if body is None else "POST", self.url + path, content=content)
            try:
                response = await self._http.send(request, stream=True)
            except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
                response = await self._http.send(request, stream=True)  # The engine had closed a kept connection.
            try:
                if response.status_code != 200:
                    text = await response.aread()
                    raise _refusal(response.status_code, _parsed(text) if text.startswith(b"{") else text[:200])
                yield response
            finally:
                await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(502, f"the engine does not answer: {str(error) or type(error).__name__}") from error

    async def call(self, path: str, body: Json | None = None) -> Any:
        async with self._exchange(path, body) as response:
            return _parsed(await response.aread() or b"null")

    async def events(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        """The events of a stream. Closing the generator hangs up, which cancels the generation."""
        async with self._exchange(path, body) as response:
            pending = b""
            # Split as bytes: as text, a line separator inside a token would end the line.
            async for chunk in response.aiter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    field, _, data = line.strip().partition(b": ")
                    if data == b"[DONE]" or field not in (b"data", b"error"):
                        continue
                    event = _parsed(data)
                    if field == b"error" or "error" in event:
                        raise _refusal(500, event)
                    yield event

    async def tokenize(self, texts: Sequence[str], parse_special: bool, add_special: bool = False) -> list[list[int]]:
        if self.flavour == "vllm":
            bodies = ({"prompt": text, "add_special_tokens": add_special} for text in texts)
            return [(await self.call("/tokenize", body))["tokens"] for body in bodies]
        # llama-server passes ids in a mixed list through, so one call serves for many texts.
        content = [item for text in texts for item in (text, -1)]
        body = {"content": content, "parse_special": parse_special, "add_special": add_special}
        tokens: list[int] = (await self.call("/tokenize", body))["tokens"] if texts else []
        ends = [index for index, token in enumerate(tokens) if token == -1]
        return [tokens[start + 1 : end] for start, end in zip([-1, *ends], ends, strict=False)]

    async def detokenize(self, tokens: Sequence[int]) -> str:
        reply = await self.call("/detokenize", {"tokens": list(tokens)})
        return str(reply["prompt" if self.flavour == "vllm" else "content"])
