"""What Ollama keeps around a GGUF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class OllamaModel(NamedTuple):
    """All that a manifest adds to its GGUF."""

    template: str
    """In Go's template language."""
    parameters: Mapping[str, Any]
    stop: tuple[str, ...]
    texts: tuple[tuple[str, str], ...]
    """Further Modelfile commands and their values, such as SYSTEM and LICENSE."""
    files: tuple[tuple[str, Path], ...]
    """Projectors, adapters and draft models, each with its Modelfile command."""
    has_renderer: bool
    messages: tuple[Mapping[str, Any], ...] = ()
    """The conversation that every chat starts with. Each has a `role` and a `content`, and may have more."""
    other_layers: tuple[str, ...] = ()
    """The media types that no Modelfile command makes."""
