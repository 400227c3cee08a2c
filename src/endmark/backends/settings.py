"""The operator's choice of engine, and what the model needs of one that we start."""

from dataclasses import dataclass, field
from pathlib import Path

from endmark.formats.gguf.metadata import Edit

LOOPBACK = "127.0.0.1"
USUAL_SLOTS = 4
USUAL_BATCH = 2048
_SPARE_HTTP_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    backend: str | None = None
    upstream: str | None = None
    upstream_model: str | None = None
    """Which one, where the upstream has several."""
    upstream_key: str | None = field(default=None, repr=False)
    context: int | None = None
    threads: int | None = None
    slots: int | None = None
    gpu_layers: int | None = None
    mmproj: str | None = None
    flags: tuple[str, ...] = ()
    """llama-server's own."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    model: Path
    context: int | None = None
    slots: int | None = None
    batch: int | None = None
    pooling: str | None = None
    """Set for an engine that gives vectors or scores and does not generate."""
    overrides: tuple[Edit, ...] = ()
    """Keys to take in place of the file's, for an engine that takes flags."""
    special: bool = False
    """Whether special tokens are printed, so that stop strings can name them."""

    @property
    def http_threads(self) -> int:
        return (self.slots or USUAL_SLOTS) + _SPARE_HTTP_THREADS
