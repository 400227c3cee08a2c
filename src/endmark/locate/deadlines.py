"""When to retry a request, and when to give up on a server.

An HTTP client's timeout is not enough. Every byte restarts it, so a server that trickles bytes never runs into it.
"""

import time
from collections.abc import Callable
from typing import TypeVar

MAX_ATTEMPTS = 4
TIMEOUT_SECONDS = 30
"""How long a server may stay silent. Every deadline is longer, so that a stalled request can still be retried."""

_SLOWEST_DOWNLOAD = 16 << 10  # In bytes a second.
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 10
_T = TypeVar("_T")


class DeadlineExceeded(Exception):
    pass


def wait_to_retry(attempt: int, retry_after: float = 0) -> None:
    time.sleep(min(_LONGEST_WAIT_SECONDS, max(_FIRST_WAIT_SECONDS * 2**attempt, retry_after)))


def reply_seconds() -> float:
    """The deadline for the HTTP headers of a reply, and for each small block of its body."""
    return 1.5 * TIMEOUT_SECONDS


def download_seconds(size: int = 0) -> float:
    """The deadline for a whole download of `size` bytes."""
    return 3 * TIMEOUT_SECONDS + size / _SLOWEST_DOWNLOAD


def within(seconds: float, call: Callable[[], _T]) -> _T:
    """Run `call` on a daemon thread. If it misses the deadline, abandon it and raise DeadlineExceeded."""
    from concurrent.futures import Future
    from threading import Thread

    outcome: Future[_T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=work, daemon=True)
    deadline = time.monotonic() + seconds
    thread.start()
    while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
        thread.join(min(left, 1))  # On Windows, Ctrl-C does not interrupt a join.
    if not outcome.done():
        raise DeadlineExceeded(f"the server is too slow: its reply is not complete after {seconds:,.0f} seconds")
    return outcome.result()
