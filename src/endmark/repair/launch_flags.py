"""The writer for launch flags: the same repair without a changed file, for those who cannot edit the model."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from endmark.checks.model import ResolvedModel
from endmark.contract.hyperparameters import spelled
from endmark.engines.profile import ScoreSettings, StopOverride
from endmark.engines.registry import PROFILES
from endmark.errors import EndmarkError, UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.formats.gguf.values import ValueType
from endmark.formats.hf.chat_templates import TemplateInFile
from endmark.formats.hf.malformed import CleanedFile
from endmark.repair.cache import cache_folder
from endmark.repair.copy import staged
from endmark.text import command_line

_SCORE_TEMPLATE = "score_template.jinja"
_OVERRIDE_TYPES = {ValueType.UINT32: "int", ValueType.FLOAT32: "float", ValueType.BOOL: "bool", ValueType.STRING: "str"}
# --override-kv holds 127 bytes, and new builds split it at commas.
_OVERRIDE_WORD = re.compile(r"[\w.-]{1,127}", re.ASCII)


def has_flag_for(patch: Patch, edited: Metadata) -> bool:
    """Whether the engine can be made to act on `edit` while the file stays as it is."""
    if patch.key.startswith(keys.CHAT_TEMPLATE) and patch.key != keys.RERANK_PROMPT:
        # A template that is given at launch replaces the one other that llama.cpp reads.
        return keys.CHAT_TEMPLATE in edited.values and "tool_use" not in edited.chat_templates
    if patch.key in keys.STOP_LISTS:
        return True  # It reads neither.
    if patch.value is None or patch.value.type not in _OVERRIDE_TYPES:
        return False
    return all(_OVERRIDE_WORD.fullmatch(word) for word in (patch.key, spelled(patch.value.data)))


def override_flags(patch: Patch) -> list[str]:
    if (value := patch.value) is None or patch.key.startswith(keys.CHAT_TEMPLATE) or patch.key in keys.STOP_LISTS:
        return []
    return ["--override-kv", f"{patch.key}={_OVERRIDE_TYPES[value.type]}:{spelled(value.data)}"]


def launch_flags(
    before: ResolvedModel, after: ResolvedModel, patches: Sequence[Patch], engines: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    found = {}
    for engine in engines:
        with suppress(OSError, EndmarkError):  # Without a cache for the files that they name, there are none.
            if not before.view(engine).failure and (flags := _flags(before, after, patches, engine)):
                found[engine] = tuple(flags)
    return found


def _flags(before: ResolvedModel, after: ResolvedModel, patches: Sequence[Patch], engine: str) -> list[str]:
    """None at all unless they make the whole repair."""
    profile, comparison, flags = PROFILES[engine], before.compared_with(engine), []
    if any(isinstance(patch, CleanedFile | TemplateInFile) for patch in patches):
        return []
    if profile.overrides_keys:
        if before.is_hf_folder or not all(has_flag_for(patch, after.metadata) for patch in patches):
            return []
        flags = [word for patch in patches for word in override_flags(patch)]
    elif profile.stop_flags is None or not before.generates or comparison.of("stop", "text", "mid-turn"):
        return []
    elif missing := [token for token in after.needed.stop if token not in comparison.applied.stop]:
        texts = list(map(before.vocabulary.text, missing))
        flags = profile.stop_flags(
            StopOverride(list(after.needed.stop), texts, lambda: _generation_folder(before, missing))
        )
    template = after.metadata.text(keys.CHAT_TEMPLATE)
    if template != before.metadata.text(keys.CHAT_TEMPLATE) and (profile.overrides_keys or before.is_hf_folder):
        # The one file would take the place of the template for tools too.
        if profile.template_flag is None or "tool_use" in after.metadata.chat_templates:
            return []
        flags += [profile.template_flag, str(_cached("chat_template.jinja", template.encode()))]
    return flags


def scoring_notes(model: ResolvedModel, engines: Sequence[str]) -> Iterator[str]:
    """How to start each engine that gives a yes/no reranker its prompt only by launch flags."""
    if not (model.needed.prompt and model.needed.answers):
        return
    template, (yes, no) = _score_template(model.needed.prompt), map(model.vocabulary.text, model.needed.answers)
    has_head = bool(model.source and model.source.is_classifier)
    for engine in engines:
        if score_flags := PROFILES[engine].score_flags:
            try:
                file = _cached(_SCORE_TEMPLATE, template.encode())
            except (OSError, EndmarkError):
                file = Path(_SCORE_TEMPLATE)
            flags = command_line(score_flags(ScoreSettings(yes, no, has_head, file)))
            yield f"The score template, {'in' if file.is_absolute() else 'to save as'} {file}: {template}"
            yield f"For the right scores, start {engine} with: {flags}"


def _score_template(prompt: str) -> str:
    """One line of Jinja, in which the prompt's own text is quoted."""
    inputs = {"{query}": "messages[0].content", "{document}": "messages[1].content"}
    pieces = filter(None, re.split(r"(\{query\}|\{document\})", prompt))
    return "".join(f"{{{{ {inputs.get(piece) or ascii(piece)} }}}}" for piece in pieces)


def _generation_folder(model: ResolvedModel, missing: list[int]) -> Path:
    from endmark.repair.folder.writer import FolderWriter

    if model.source is None:
        raise UsageError("there is no generation config to correct without a source")
    writer = FolderWriter(model, model.source)
    writer.change_stop_ids(missing)
    (content,) = writer.changed().values()
    return _cached("generation_config.json", content or b"").parent


def _cached(name: str, content: bytes) -> Path:
    path = cache_folder() / f"launch-{hashlib.sha256(content).hexdigest()[:16]}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path, len(content), force=True) as partial:
        partial.write_bytes(content)
    return path
