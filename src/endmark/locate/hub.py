"""A repository on the Hugging Face hub, read through the hub client's cache and settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from endmark.errors import EndmarkError
from endmark.locate import pace
from endmark.locate.hub_client import paced_downloads
from endmark.locate.ranges import MAX_ATTEMPTS, wait_to_retry

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo


class Repository:
    """One commit of a repository. Without a connection, whatever the cache holds of it."""

    def __init__(self, name: str, revision: str | None, failure: type[EndmarkError], cache: str | None = None) -> None:
        self._cache = cache
        self.name = self.repo = name
        self.revision = revision
        self._failure = failure
        self._snapshot: Path | None = None

    def named(self, name: str) -> "Repository":
        """The same commit under another name for reports."""
        renamed = copy(self)
        renamed.name = name
        return renamed

    def path(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        commit, files = self._listing
        if file not in files:
            return None
        if self._snapshot and (cached := self.cached(file)):
            return cached
        # The first file goes by the revision's name, which the cache must learn for use offline.
        revision = commit if self._snapshot else self.revision
        with self._explained(), paced_downloads():
            path = Path(
                hf_hub_download(
                    self.repo, file, revision=revision, cache_dir=self._cache, etag_timeout=pace.TIMEOUT_SECONDS
                )
            )
        self._snapshot = path.parents[file.count("/")]
        return path

    def has(self, file: str) -> bool:
        return file in self.files

    @property
    def files(self) -> frozenset[str]:
        return self._listing[1]

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repo, file, self._cache, revision=self._listing[0])
        return Path(path) if isinstance(path, str) else None

    def url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, file, revision=self._listing[0])

    def children(self, folder: str) -> list[str]:
        return sorted(file for file in self.files if file.rpartition("/")[0] == folder)

    @cached_property
    def _listing(self) -> tuple[str | None, frozenset[str]]:
        try:
            with self._explained():
                info = self._info()
        except EndmarkError as error:
            self._snapshot = self._cached_snapshot() if _is_unreachable(error.__cause__) else None
            if self._snapshot is None:
                raise
            held = (path for path in self._snapshot.rglob("*") if path.is_file())
            return self._snapshot.name, frozenset(path.relative_to(self._snapshot).as_posix() for path in held)
        return info.sha, frozenset(sibling.rfilename for sibling in info.siblings or ())

    def _info(self, attempt: int = 0) -> "ModelInfo":
        from huggingface_hub import model_info

        try:
            ask = partial(model_info, self.repo, revision=self.revision, timeout=pace.TIMEOUT_SECONDS)
            return pace.in_time(ask, timeouts=3)  # A long listing needs them on a slow link.
        except OSError as error:
            if _status(error) is None or not _is_unreachable(error) or attempt == MAX_ATTEMPTS - 1:
                raise
        wait_to_retry(attempt)
        return self._info(attempt + 1)

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import constants

        root = Path(self._cache or constants.HF_HUB_CACHE, "models--" + self.repo.replace("/", "--"))
        revision = self.revision or "main"
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if snapshot.is_dir() else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        # The client raises its own errors, OSError, ValueError, and those of whichever HTTP library it uses.
        except Exception as error:
            raise self._failure(f"{self.name}: {self._explain(error)}") from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            return self._explain(error.__cause__)
        if isinstance(error, errors.GatedRepoError):
            return "the repository is gated; accept its terms on the hub, and log in with `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the repository has no revision {self.revision}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "no such path, and not in the hub's cache while HF_HUB_OFFLINE is set"
        if (status := _status(error)) in (401, 403, 404):
            return f"no such path, and the hub has no such repository or denies access to it (HTTP {status})"
        if isinstance(error, OSError) and error.filename:
            return f"cannot write to the hub's cache: {error.strerror}"
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
        return f"no such path, and the hub is unreachable: {cause}"


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_unreachable(error: BaseException | None) -> bool:
    status = _status(error)
    return status is None or status == 429 or status >= 500
