"""Reads an Ollama manifest: the template, parameters and other layers that Ollama stores with a GGUF."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from endmark.errors import SourceError
from endmark.formats.hf.files import MAX_FILE_BYTES, Folder, Node, read_json

_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_FILE_COMMANDS = {"projector": "FROM", "adapter": "ADAPTER", "draft": "DRAFT"}
_KNOWN_LAYERS = ("model", "template", "prompt", "system", "license", "params", "messages", *_FILE_COMMANDS)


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


def _blob_if_present(store: Folder, entry: Node) -> str | None:
    digest = _DIGEST.fullmatch(entry["digest"].require(str))
    if not digest:
        raise entry["digest"].wrong("a SHA-256 digest")
    file = f"blobs/sha256-{digest[1]}"
    return file if store.path(file) else None


def _blob(store: Folder, entry: Node) -> str:
    if file := _blob_if_present(store, entry):
        return file
    raise SourceError(f"{store.name}: the blob {entry['digest'].value} is missing; pull the model again")


def _text(path: Path) -> str:
    """Decode leniently and keep the line endings, as Ollama accepts any bytes as text."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SourceError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes().decode(errors="replace")


def _kind(layer: Node) -> str:
    return layer["mediaType"].get(str, "").removeprefix(_LAYER)


def _layers(manifest: Node, *kinds: str) -> list[Node]:
    return [layer for layer in manifest["layers"].items() if _kind(layer) in kinds]


def _manifest(store: Folder, file: str) -> Node:
    manifest = read_json(store, file)
    # A manifest list has a child for each runner, but only those that were pulled are in the store.
    for child in manifest["manifests"].items():
        held = _blob_if_present(store, child)
        if held and _layers(candidate := read_json(store, held), "model"):
            return candidate
    return manifest


def read_manifest(store: Folder, file: str) -> tuple[OllamaModel, list[Path]]:
    """The settings in the manifest `file` of an Ollama store, and the blobs that hold the model's GGUF."""
    manifest = _manifest(store, file)

    def blobs(*kinds: str) -> list[str]:
        return [_blob(store, layer) for layer in _layers(manifest, *kinds)]

    def texts(*kinds: str) -> list[str]:
        return [_text(store.root / blob) for blob in blobs(*kinds)]

    config = read_json(store, _blob(store, manifest["config"])) if manifest["config"] else Node(None, file)
    parameters = next((read_json(store, blob) for blob in blobs("params")), Node(None, file))
    messages = [message for blob in blobs("messages") for message in read_json(store, blob).items()]
    settings = [key for key in ("renderer", "parser", "requires") if config[key].value]
    model = OllamaModel(
        template="".join(texts("template", "prompt")[-1:]),
        parameters=parameters.get(dict, {}),
        stop=tuple(node.require(str) for node in parameters["stop"].one_or_more()),
        texts=(
            *((key.upper(), config[key].require(str)) for key in settings),
            *((kind.upper(), text) for kind in ("system", "license") for text in texts(kind)),
        ),
        files=tuple((command, store.root / blob) for kind, command in _FILE_COMMANDS.items() for blob in blobs(kind)),
        has_renderer=bool(config["renderer"].value),
        messages=tuple(
            message.get(dict, {}) | {key: message[key].get(str, "") for key in ("role", "content")}
            for message in messages
        ),
        other_layers=tuple(sorted(set(map(_kind, manifest["layers"].items())).difference(_KNOWN_LAYERS))),
    )
    return model, [store.root / blob for blob in blobs("model")]
