"""The HTTP client under the hub's own, whose certificates and proxies are the ones to use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from endmark.locate.pace import Pace


def http_library() -> Any:
    """httpx or its successor. Releases of the hub's client differ in that, and so in whom they trust."""
    from huggingface_hub import utils

    return getattr(utils, "httpx", None) or import_module("httpx")


@contextmanager
def paced_downloads() -> Iterator[None]:
    """Holds what the hub's client fetches on this thread to the least pace. It has no deadline of its own."""
    from threading import get_ident

    from huggingface_hub import get_session

    pace, thread = Pace(), get_ident()

    class PacedBody(http_library().SyncByteStream):  # type: ignore[misc]
        def __init__(self, body: Any) -> None:
            self._chunks, self.close = iter(body), body.close

        def __iter__(self) -> Iterator[bytes]:
            while True:
                with pace.waiting():
                    chunk = next(self._chunks, None)
                if chunk is None:
                    return
                pace.earn(len(chunk))
                yield chunk

    def watch(response: Any) -> None:
        if get_ident() == thread:
            response.stream = PacedBody(response.stream)

    hooks = get_session().event_hooks["response"]
    hooks.append(watch)
    try:
        yield
    finally:
        hooks.remove(watch)
