"""The operator's engine options, and the configuration with which an engine is launched."""

from dataclasses import dataclass, field
from pathlib import Path

from endmark.formats.gguf.metadata import Patch

ONNX_RUNTIME = "onnxruntime"
"""Its name for --backend."""
LOOPBACK = "127.0.0.1"
DEFAULT_SLOTS = 4
DEFAULT_BATCH = 2048
_SPARE_HTTP_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    backend: str | None = None
    upstream: str | None = None
    upstream_model: str | None = None
    """The model to use, if the upstream serves several."""
    upstream_key: str | None = field(default=None, repr=False)
    context: int | None = None
    threads: int | None = None
    slots: int | None = None
    gpu_layers: int | None = None
    mmproj: str | None = None
    flags: tuple[str, ...] = ()
    """Extra llama-server flags, given after `--`."""
    needs_llama_cpp: bool = False
    """Set where a file is being judged, so that no faster backend takes llama.cpp's place."""


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    model: Path
    context: int | None = None
    slots: int | None = None
    batch: int | None = None
    pooling: str | None = None
    """Set for embedding and reranking, and None for generation."""
    overrides: tuple[Patch, ...] = ()
    """GGUF keys to override at launch, if the engine accepts flags."""
    special: bool = False
    """Whether the engine prints special tokens (`--special`), so that stop strings can match them."""
    second_segment_offset: int | None = None
    """For a copy that emulates segment ids: what to add to a token's id to put it in the second segment."""

    @property
    def http_threads(self) -> int:
        return (self.slots or DEFAULT_SLOTS) + _SPARE_HTTP_THREADS
