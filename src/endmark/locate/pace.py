"""Deadlines for a server that drips. A timeout on each read is none, as every byte restarts it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

TIMEOUT_SECONDS = 30
LEAST_BYTES_PER_SECOND = 1024

_T = TypeVar("_T")


class TooSlow(Exception):
    pass


class Pace:
    """Waiting spends an allowance of time, and bytes earn it back. So a slow link may take as long as it needs."""

    def __init__(self) -> None:
        self._allowance: float = TIMEOUT_SECONDS

    def earn(self, size: int) -> None:
        self._allowance = min(TIMEOUT_SECONDS, self._allowance + size / LEAST_BYTES_PER_SECOND)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._allowance < 0:
            raise TooSlow(f"the server sends less than {LEAST_BYTES_PER_SECOND:,} bytes a second")
        start = time.monotonic()
        try:
            yield
        except Exception:
            # A flat price, so that a link which stalls now and then still gets its further attempts.
            self._allowance -= TIMEOUT_SECONDS / 6
            raise
        self._allowance -= min(time.monotonic() - start, TIMEOUT_SECONDS)


def in_time(call: Callable[[], _T], timeouts: float = 1.5) -> _T:
    """A call that is late is left behind, on a thread that does not keep the process from ending."""
    from concurrent.futures import Future
    from threading import Thread

    seconds = timeouts * TIMEOUT_SECONDS
    outcome: Future[_T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TooSlow(f"the server's reply is not complete after {seconds:g} seconds")
    return outcome.result()
