"""A repository on the Hugging Face hub, read with the cache and the settings of huggingface_hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from endmark.errors import EndmarkError
from endmark.formats.hf.files import MAX_FILE_BYTES
from endmark.locate import deadlines
from endmark.locate.deadlines import MAX_ATTEMPTS, DeadlineExceeded, download_seconds, wait_to_retry, within

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_LARGEST_WEIGHTS = 1 << 40


class Repository:
    """One commit of a repository. If the hub is unreachable, it has only the files that are in the cache."""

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

        commit, sizes, _ = self._listing
        if file not in sizes:
            return None
        if self._snapshot and (cached := self.cached(file)):
            return cached
        # Ask for the first file by the revision's name, so that the cache records its commit for offline use.
        revision = commit if self._snapshot else self.revision
        download = partial(
            hf_hub_download,
            self.repo,
            file,
            revision=revision,
            cache_dir=self._cache,
            etag_timeout=deadlines.TIMEOUT_SECONDS,
        )
        with self._translated_errors():
            try:
                path = Path(within(download_seconds(sizes[file]), download))
            except (DeadlineExceeded, KeyboardInterrupt, SystemExit):
                self._remove_abandoned_download()
                raise
        self._snapshot = path.parents[file.count("/")]
        return path

    def has(self, file: str) -> bool:
        return file in self.files

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(self._listing[1])

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repo, file, self._cache, revision=self._listing[0])
        return Path(path) if isinstance(path, str) else None

    def url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, file, revision=self._listing[0])

    def children(self, folder: str) -> list[str]:
        return sorted(file for file in self.files if file.rpartition("/")[0] == folder)

    @property
    def base_models(self) -> list[str]:
        """What its model card gives as `base_model`."""
        stated = self._listing[2]
        return [each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)]

    @cached_property
    def _listing(self) -> tuple[str | None, dict[str, int], object]:
        """The commit, the size of each file in it, and its model card's `base_model`."""
        try:
            with self._translated_errors():
                info = self._info()
        except EndmarkError as error:
            self._snapshot = self.cached_snapshot() if _is_unreachable(error.__cause__) else None
            if self._snapshot is None:
                raise
            held = (path for path in self._snapshot.rglob("*") if path.is_file())
            return self._snapshot.name, {path.relative_to(self._snapshot).as_posix(): 0 for path in held}, None
        sizes = {file.rfilename: _stated_size(file.rfilename, file.size) for file in info.siblings or ()}
        return info.sha, sizes, info.card_data.get("base_model") if info.card_data else None

    def _info(self, attempt: int = 0) -> "ModelInfo":
        from huggingface_hub import model_info

        try:
            ask = partial(
                model_info, self.repo, revision=self.revision, timeout=deadlines.TIMEOUT_SECONDS, files_metadata=True
            )
            return within(download_seconds(), ask)
        except OSError as error:
            if _status(error) is None or not _is_unreachable(error) or attempt == MAX_ATTEMPTS - 1:
                raise
        wait_to_retry(attempt)
        return self._info(attempt + 1)

    @property
    def _cache_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(self._cache or constants.HF_HUB_CACHE, "models--" + self.repo.replace("/", "--"))

    def _remove_abandoned_download(self) -> None:
        """Remove the temporary file that this process has open, which the download's thread may never get to do.

        huggingface_hub never resumes a file named `ETAG.RANDOM.incomplete`, and it can hold gigabytes.
        """
        import psutil

        with suppress(psutil.Error, OSError):
            for path in (Path(file.path) for file in psutil.Process().open_files()):
                if path.match("*.*.incomplete") and path.is_relative_to(self._cache_folder.resolve()):
                    path.unlink()

    def cached_snapshot(self) -> Path | None:
        """The folder that the cache has for the revision. The hub is not asked."""
        root = self._cache_folder
        revision = self.revision or "main"
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if snapshot.is_dir() else None

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        # The client raises its own errors, OSError, ValueError, and those of whichever HTTP library it uses.
        except Exception as error:
            raise self._failure(f"{self.name}: {self._describe_error(error)}") from error

    def _describe_error(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            return self._describe_error(error.__cause__)
        if isinstance(error, DeadlineExceeded):
            return str(error)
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


def _stated_size(file: str, size: object) -> int:
    """A mirror may not list sizes. Then assume a generous one, so that the deadline stops no real download."""
    if isinstance(size, int) and 0 <= size <= _LARGEST_WEIGHTS:
        return size
    return MAX_FILE_BYTES if file.endswith((".json", ".jinja", ".txt")) else _LARGEST_WEIGHTS


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_unreachable(error: BaseException | None) -> bool:
    status = _status(error)
    return status is None or status == 429 or status >= 500
