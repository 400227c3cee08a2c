"""Reads a request's body, and refuses one that would cost too much to hold or to parse."""

import asyncio
import re
from collections.abc import Callable

from starlette.types import Receive

from endmark.backends.errors import RequestError

MAX_BODY_BYTES = 32 << 20
_BODY_SECONDS = 60
# Parsing creates a Python object for each of these, which can be a hundred times its size in the body.
_MOST_VALUES = 2_200_000
_MOST_STRINGS = 600_000
_MOST_CONTAINERS = 250_000


def too_large() -> RequestError:
    return RequestError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", status=413)


async def read_body(receive: Receive, on_growth: Callable[[int], None]) -> bytes | None:
    """Returns None if the client disconnects first. `on_growth` is called with the size so far."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_BODY_BYTES:
                    raise too_large()
                on_growth(len(body))
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise RequestError(f"the body did not arrive in {_BODY_SECONDS} seconds", status=408) from None
    return None


def refuse_complex_json(body: bytes) -> None:
    """Rejects a JSON document with too many strings, containers or values, without parsing it."""
    if len(body) <= _MOST_CONTAINERS:
        return
    if b"\0" in body:  # The parser would take UTF-16, in which the counts below are wrong.
        raise RequestError("the body is not JSON in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    _require_at_most(unescaped.count(b'"') // 2, _MOST_STRINGS, "strings")
    structure = re.sub(rb'"[^"]*"', b"", unescaped)
    _require_at_most(structure.count(b"[") + structure.count(b"{"), _MOST_CONTAINERS, "lists and objects")
    _require_at_most(structure.count(b","), _MOST_VALUES, "values")


def _require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise RequestError(f"the body has {count:,} {what}, which is more than the limit of {most:,}", status=413)
