"""Applies the repairs of `fix` to a backend that endmark starts, without changing the model file."""

import hashlib
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from endmark.advice import Advice
from endmark.backends.launching import StartableBackend
from endmark.checks.catalogue import ABOUT_HYPERPARAMETERS, ABOUT_IDS, ABOUT_TEMPLATES
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve, resolve_patched
from endmark.checks.template.agents import TEMPLATE_REFUSES
from endmark.engines.registry import DEFAULT, PROFILES
from endmark.errors import WriteError, WrongResults, reason
from endmark.formats.gguf import hyperparameter_keys, keys
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.writer import encode_header
from endmark.formats.loaded_model import ModelfilePatch
from endmark.formats.template.lenient import mishandled
from endmark.locate.headers import HeaderReader
from endmark.locate.loader import LocatedModel, local_path
from endmark.locate.location import LocalPart, numbered, real
from endmark.repair.cache import cache_folder
from endmark.repair.diagnosis import diagnose
from endmark.repair.gguf.output import write_output
from endmark.repair.launch_flags import has_flag_for
from endmark.repair.plan import plan_repair
from endmark.text import listed, printable

_log = logging.getLogger("endmark")


@dataclass(frozen=True)
class RepairedModel:
    model: LocatedModel
    """The model for the engine to load: the original, or a repaired copy."""
    resolved: ResolvedModel
    """The model as the engine will see it, after the edits."""
    patches: tuple[Patch, ...] = ()
    overrides: tuple[Patch, ...] = ()
    """The edits that are passed as launch flags, because they are not in the loaded file."""


def _patches_for(resolved: ResolvedModel, profiles: tuple[str, ...]) -> tuple[Patch, ...]:
    return tuple(patch for patch in plan_repair(resolved, profiles).patches if _is_for_the_engine(patch, resolved))


def repaired_in_memory(model: LocatedModel, resolved: ResolvedModel) -> RepairedModel:
    """For a backend that takes the keys from endmark, and only the tensors from the file."""
    patches = _patches_for(resolved, (DEFAULT,))
    return RepairedModel(model, resolve_patched(resolved, patches) if patches else resolved, patches)


def repaired(model: LocatedModel, resolved: ResolvedModel, backend: StartableBackend) -> RepairedModel:
    """Uses launch flags if they can express every edit, and otherwise a repaired copy of the file."""
    patches = _patches_for(resolved, backend.profiles)
    if not patches:
        return RepairedModel(model, resolved)
    edited = resolve_patched(resolved, patches)
    told = tuple(patch for patch in patches if backend.takes_flags() and has_flag_for(patch, edited.metadata))
    if told == patches:
        return RepairedModel(model, edited, patches, told)
    try:
        return RepairedModel(_cached_copy(model, patches), edited, patches)
    except WriteError as error:
        left, partly = [patch.key for patch in patches if patch not in told], resolve_patched(resolved, told)
        cause = Advice(f"{listed(left)} stays uncorrected: ", error.message, "; set ENDMARK_CACHE to another folder")
        errors = diagnose(partly, backend.profiles).errors
        changes_template = any(key.startswith(keys.CHAT_TEMPLATE) for key in left)
        if changes_template or any(found.fixable and found.rule in ABOUT_IDS for found in errors):
            raise WrongResults("prompts", cause) from error
        _log.warning("%s", cause)  # The server compensates for the remaining faults in each request.
        return RepairedModel(model, partly, told, told)


def loses_messages(model: LocatedModel) -> bool:
    """Whether the chat template silently drops or garbles a message that `--lenient` would keep."""
    resolved = resolve(model.loaded)
    requested = resolved.patched(resolved.requested)
    rendering = requested.own_rendering if resolved.generates else None
    if rendering is None:
        return False
    passed_on = PROFILES[DEFAULT].passes_on("".join(requested.metadata.chat_templates.values()), rendering)
    losses = filter(None, map(rendering.lost_shapes.get, passed_on))
    return not rendering.drops.isdisjoint(mishandled(rendering)) or any(loss.error is None for loss in losses)


def warn_of_what_remains(resolved: ResolvedModel, profile: str) -> None:
    """The server corrects BOS, EOS and stop tokens itself, and tokenizes for an embedder or a reranker. For the rest it
    relies on the engine.
    """
    left_to_the_engine = ABOUT_HYPERPARAMETERS | (ABOUT_IDS | ABOUT_TEMPLATES if resolved.generates else set())
    for found in diagnose(resolved, [profile]).findings:
        if found.severity == "error" and found.rule in left_to_the_engine:
            _log.warning("serving does not fix error[%s]: %s", found.rule, printable(found.evidence))
        elif found.rule == TEMPLATE_REFUSES.id and profile in found.engines and not resolved.lenient:
            _log.info("an agent's requests may fail without --lenient: %s", printable(found.evidence))


def _is_for_the_engine(patch: Patch, resolved: ResolvedModel) -> bool:
    """An embedder's or reranker's pooling, prompt and head are applied by the server, so the engine needs no edit for
    them.
    """
    if isinstance(patch, ModelfilePatch):  # It is for Ollama's Modelfile.
        return False
    starts = ("tokenizer.ggml.", *map(resolved.metadata.key, ("attention.", *hyperparameter_keys.TYPES)))
    return resolved.generates or patch.key.startswith(starts)


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def _cached_copy(model: LocatedModel, patches: tuple[Patch, ...]) -> LocatedModel:
    """The whole file is copied, because llama.cpp cannot load the metadata from one file and unmodified weights from
    another.
    """
    assert model.location is not None and model.header is not None
    original = real(local_path(model))
    status = original.stat()
    folder = cache_folder() / f"repaired-{_digest([bytes(original)])}"
    state = _digest([b"%d %d" % (status.st_size, status.st_mtime_ns)])
    stem, count = f"{state}-{_digest(encode_header(model.header, patches))}", len(model.location.parts)
    paths = [folder / name for name in (numbered(stem, count) if count > 1 else [f"{stem}.gguf"])]
    if not all(path.is_file() for path in paths):
        _log.info(
            "launch flags cannot fix this file, so a repaired copy is written once (`fix --in-place` avoids that): %s",
            paths[0],
        )
        _clear(folder, keep=state)
        location = replace(model.location, parts=tuple(part.fetched() for part in model.location.parts), ollama=None)
        write_output(model._replace(location=location), patches, paths, force=True, progress=None)
    location = replace(model.location, parts=tuple(map(LocalPart, paths)))
    header, weights = HeaderReader().read(location)
    return LocatedModel(model.name, replace(model.loaded, metadata=weights.metadata), location, header, weights)


def _clear(folder: Path, keep: str) -> None:
    """Creates the folder, and deletes the copies of earlier versions of the file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"{folder}: {reason(error)}") from error
    for copy in folder.glob("*.gguf"):
        if not copy.name.startswith(keep):
            with suppress(OSError):
                copy.unlink()
