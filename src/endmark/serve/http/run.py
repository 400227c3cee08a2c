"""Runs the server until it is told to stop."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from endmark.backends.settings import EngineOptions
from endmark.errors import UsageError, reason
from endmark.locate.loader import LocatedModel
from endmark.serve.http.app import make_app
from endmark.serve.http.guard import Access
from endmark.serve.served_model import Policy
from endmark.serve.session import open_session
from endmark.text import printable

_DRAIN_SECONDS = 120
_log = logging.getLogger("endmark")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Like uvicorn's, but does not raise the signal again, so that a graceful shutdown exits with 0."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            _log.info("running requests get %d seconds to finish; Ctrl-C ends them now", _DRAIN_SECONDS)
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        await super().shutdown(sockets)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn would print a traceback for each request that it ends itself."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(
    model: LocatedModel, options: EngineOptions, policy: Policy, address: tuple[str, int], access: Access
) -> None:
    # A port that is taken should fail now, not after the model has loaded.
    with _bound(*address) as listener:
        host, port = listener.getsockname()[:2]
        if not access.api_key and not ipaddress.ip_address(host).is_loopback:
            _log.warning("anyone who can reach %s can use this server; pass --api-key to protect it", host)

        async def run() -> None:
            async with open_session(model, options, policy) as session:
                config = uvicorn.Config(
                    make_app(session, access),
                    log_level="warning",
                    lifespan="off",
                    timeout_graceful_shutdown=_DRAIN_SECONDS,
                )
                listener.listen(config.backlog)
                url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
                _log.info("serving %s on %s, with %s", printable(model.name), url, session.served.backend.info.name)
                await _Server(config).serve([listener])

        asyncio.run(run())


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    # asyncio sets TCP_NODELAY only on sockets that were created with IPPROTO_TCP.
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        try:
            if hasattr(socket, "SO_REUSEPORT"):  # On Windows the option would let others take the port.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
        except OSError as error:
            raise UsageError(f"cannot listen on {host} port {port}: {reason(error)}") from error
        yield listener
