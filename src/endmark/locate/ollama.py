"""The models in Ollama's stores (`manifest/paths.go` and `server/images.go`)."""

import re
from pathlib import Path

from endmark.errors import ModelError, SourceError, reason
from endmark.formats.hf.files import MAX_FILE_BYTES, Folder, Node, read_json
from endmark.formats.ollama.manifest import OllamaModel
from endmark.locate.location import LocalPart, Location
from endmark.locate.ollama_stores import stores

__all__ = ["PREFIX", "OllamaModel", "installed_names", "ollama_location"]

PREFIX = "ollama:"
_LAYER = "application/vnd.ollama.image."
_TREES = ("manifests-v2", "manifests")
_DEFAULT_HOSTS = ("registry.ollama.ai", "ollama.com")
_NAME_PART = re.compile(r"\w[\w.:-]*")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_FILE_COMMANDS = {"projector": "FROM", "adapter": "ADAPTER", "draft": "DRAFT"}
_KNOWN_LAYERS = ("model", "template", "prompt", "system", "license", "params", "messages", *_FILE_COMMANDS)


def _manifests() -> dict[str, tuple[Path, Path]]:
    """Each model's store and manifest, by its shortest name, or by the manifest's path if an earlier store has that."""
    found: dict[str, tuple[Path, Path]] = {}
    for store in stores():
        held: dict[str, Path] = {}
        for manifest in (path for tree in _TREES for path in _manifest_files(store / tree)):
            host, namespace, model, tag = manifest.parts[-4:]
            held.setdefault(_short_name([host, namespace, model], tag), manifest)
        found |= {str(manifest) if name in found else name: (store, manifest) for name, manifest in held.items()}
    return found


def _manifest_files(tree: Path) -> list[Path]:
    try:
        return sorted(path for path in tree.glob("*/*/*/*") if _NAME_PART.fullmatch(path.name) and not path.is_dir())
    except OSError:
        return []


def _short_name(parts: list[str], tag: str) -> str:
    if len(parts) == 3 and parts[0] in _DEFAULT_HOSTS:
        parts = parts[1:]
    if len(parts) == 2 and parts[0] == "library":
        parts = parts[1:]
    return f"{'/'.join(parts)}:{tag}"


def installed_names() -> list[str]:
    return [PREFIX + name for name in _manifests()]


def ollama_location(name: str) -> Location:
    given = name.removeprefix(PREFIX)
    *folders, last = given.split("/")
    model, _, tag = last.partition(":")
    wanted = given.lower(), _short_name([*folders, model], tag or "latest").lower()
    found = next((entry for known, entry in _manifests().items() if known.lower() in wanted), None)
    if found is None:
        raise ModelError(f"{name}: no such model in {' or '.join(map(str, stores()))}; OLLAMA_MODELS names the store")
    try:
        return _read(name, Folder(found[0]), found[1].relative_to(found[0]).as_posix())
    except SourceError as error:
        raise ModelError(f"{name}: {error}") from error
    except OSError as error:
        raise ModelError(f"{name}: {error.filename}: {reason(error)}") from error


def _held_blob(store: Folder, entry: Node) -> str | None:
    digest = _DIGEST.fullmatch(entry["digest"].require(str))
    if not digest:
        raise entry["digest"].wrong("a SHA-256 digest")
    file = f"blobs/sha256-{digest[1]}"
    return file if store.path(file) else None


def _blob(store: Folder, entry: Node) -> str:
    if file := _held_blob(store, entry):
        return file
    raise SourceError(f"{store.name}: the blob {entry['digest'].value} is missing; pull the model again")


def _text(path: Path) -> str:
    """Ollama takes any bytes for text, and its line ends count."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SourceError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes().decode(errors="replace")


def _kind(layer: Node) -> str:
    return layer["mediaType"].get(str, "").removeprefix(_LAYER)


def _layers(manifest: Node, *kinds: str) -> list[Node]:
    return [layer for layer in manifest["layers"].items() if _kind(layer) in kinds]


def _manifest(store: Folder, file: str) -> Node:
    manifest = read_json(store, file)
    # A list has a child for each runner, and only those that were pulled are there.
    for child in manifest["manifests"].items():
        held = _held_blob(store, child)
        if held and _layers(candidate := read_json(store, held), "model"):
            return candidate
    return manifest


def _read(name: str, store: Folder, file: str) -> Location:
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
    return Location(name, tuple(LocalPart(store.root / blob) for blob in blobs("model")), ollama=model)
