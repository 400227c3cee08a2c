"""Reads a file by HTTP range requests of growing size, so that reading a GGUF header downloads little else."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from endmark.errors import FileChanged, ModelError, reason
from endmark.locate import deadlines
from endmark.locate.deadlines import MAX_ATTEMPTS, DeadlineExceeded, reply_seconds, wait_to_retry, within
from endmark.locate.hub_names import is_on_endpoint
from endmark.locate.location import Stream

if TYPE_CHECKING:
    import httpx

_FIRST_RANGE = 1 << 18
# Each block of this size has its own deadline, so a download of any size succeeds at about 1 KiB a second.
_BLOCK_SIZE = 32 << 10
# A server that ignores ranges sends all that lies before the wanted bytes too.
_MOST_SKIPPED = 16 << 20
_STATUS_MESSAGES = {
    401: "access needs a login (HTTP 401); for a gated or private repository, run `hf auth login`",
    403: "access is denied (HTTP 403); a gated repository needs its terms accepted",
    404: "no such file (HTTP 404)",
}


class _TransientFailure(Exception):
    """A failure that is worth a retry, such as HTTP 429 or 503."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class UrlPart(NamedTuple):
    name: str
    url: str

    @contextmanager
    def open(self, first: range | None = None) -> Iterator[tuple[Stream, int]]:
        with ExitStack() as stack:
            try:
                client, headers = _client_for(self.url, stack)
            except OSError as error:
                raise ModelError(f"{self.name}: cannot load the trusted certificates: {reason(error)}") from error
            if not all(map(str.isascii, headers.values())):
                raise ModelError(f"{self.name}: the hub token holds a character that is not ASCII")
            reader = _RangeReader(client, headers, self)
            stack.callback(reader.close)
            if first:
                reader.seek(first.start)
                reader.wanted_end, reader.needs_ranges = first.stop, first.start > _MOST_SKIPPED
            reader.fetch_more()
            yield reader, reader.size

    def fetched(self) -> "UrlPart":
        return self


def read_exactly(stream: Stream, offset: int, size: int) -> bytes:
    """Read from the middle of a file. From a server, nothing else is requested."""
    stream.seek(offset)
    if isinstance(stream, _RangeReader):
        stream.wanted_end = offset + size
    return stream.read(size)


def _http_library() -> Any:
    """httpx or its successor, whichever huggingface_hub uses. The two trust different certificate stores."""
    from huggingface_hub import utils

    return getattr(utils, "httpx", None) or import_module("httpx")


def _next_block(chunks: Iterator[bytes]) -> bytes:
    """At least `_BLOCK_SIZE` bytes of a reply's body, or all that is left of it."""
    block = b""
    while len(block) < _BLOCK_SIZE and (chunk := next(chunks, b"")):
        block += chunk
    return block


def _client_for(url: str, stack: ExitStack) -> tuple[Any, dict[str, str]]:
    """An HTTP client and headers. Only the hub gets the hub token, which is dropped on a redirect to another origin."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if is_on_endpoint(url):
        return get_session(), build_hf_headers(library_name="endmark")
    return stack.enter_context(_http_library().Client()), {}


class _RangeReader:
    def __init__(self, client: "httpx.Client", headers: dict[str, str], part: UrlPart) -> None:
        self._client = client
        self._headers = headers | {"Accept-Encoding": "identity"}
        self._part = part
        self._response: httpx.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._version: tuple[object, ...] | None = None
        self._buffer = bytearray()
        self._fetched = 0  # The offset at which the buffer ends.
        self._streamed = 0  # The offset that the open response has reached.
        self.size = 0
        self.wanted_end = 0  # If this lies ahead, a request ends there.
        self.needs_ranges = False

    def read(self, size: int) -> bytes:
        while len(self._buffer) < size and self._fetched < self.size:
            self.fetch_more()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def seek(self, offset: int) -> None:
        if offset != self._fetched - len(self._buffer):
            self.close()
            self._buffer.clear()
            self._fetched = offset

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._chunks = iter(())

    def fetch_more(self) -> None:
        library = _http_library()
        for attempt in range(MAX_ATTEMPTS):
            try:
                if self._buffer_next_block() or self._request() or self._buffer_next_block():
                    return
                raise _TransientFailure("the reply ended early")
            except (library.TransportError, _TransientFailure) as error:
                self.close()
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise ModelError(
                        f"{self._part.name}: {error}; set SSL_CERT_FILE to the CA certificate to trust"
                    ) from error
                if attempt == MAX_ATTEMPTS - 1:
                    cause = str(error) or type(error).__name__
                    raise ModelError(f"{self._part.name}: gave up after {MAX_ATTEMPTS} attempts: {cause}") from error
                wait_to_retry(attempt, getattr(error, "wait", 0))
            except (library.HTTPError, library.InvalidURL, UnicodeError, ConnectionError, DeadlineExceeded) as error:
                raise ModelError(f"{self._part.name}: {error}") from error

    def _buffer_next_block(self) -> bool:
        """Buffer the next new bytes of the open response. Returns False if it has no more.

        A server that ignores ranges starts again at the beginning, so bytes that we already have are skipped.
        """
        while chunk := within(reply_seconds(), partial(_next_block, self._chunks)):
            self._streamed += len(chunk)
            if self._streamed > self._fetched:
                self._buffer += chunk[self._fetched - self._streamed :]
                self._fetched = self._streamed
                return True
        return False

    def _request(self) -> bool:
        """Request the next range, which is as long as all that came before it. Returns True if the file is empty."""
        self.close()
        end = self.wanted_end if self.wanted_end > self._fetched else self._fetched + max(_FIRST_RANGE, self._fetched)
        wanted = f"bytes={self._fetched}-{end - 1}"
        request = self._client.build_request(
            "GET", self._part.url, headers=self._headers | {"Range": wanted}, timeout=deadlines.TIMEOUT_SECONDS
        )
        response = within(reply_seconds(), partial(self._client.send, request, stream=True, follow_redirects=True))
        self._response = response
        status, headers = response.status_code, response.headers
        if status == 429 or status >= 500:
            wait = 0.0
            with suppress(ValueError):
                wait = float(headers.get("Retry-After", 0))
            raise _TransientFailure(f"HTTP {status}", wait)
        if status not in (200, 206, 416):
            raise ModelError(f"{self._part.name}: {_STATUS_MESSAGES.get(status, f'the server answered HTTP {status}')}")
        if status == 200 and self.needs_ranges:
            raise ModelError(f"{self._part.name}: the server ignores range requests, so download the file first")
        self._streamed, size = (0, 0) if status == 416 else self._extent(response)
        version = (size, headers.get("ETag") or headers.get("Last-Modified"))
        if self._version not in (None, version):
            raise FileChanged(f"{self._part.name}: the file changed while it was being read")
        self._version, self.size, self._chunks = version, size, response.iter_raw()
        return size == 0

    def _extent(self, response: "httpx.Response") -> tuple[int, int]:
        """Where the reply starts in the file, and the file's size."""
        if response.status_code == 200:
            stated = re.fullmatch(r"()(\d{1,18})", response.headers.get("Content-Length", ""))
        else:
            stated = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", response.headers.get("Content-Range", ""))
        if not stated:
            raise ModelError(f"{self._part.name}: the server does not give the file's size, so download it first")
        if int(stated[1] or 0) > self._fetched:
            raise ModelError(f"{self._part.name}: the server sent another range than the one asked for")
        return int(stated[1] or 0), int(stated[2])
