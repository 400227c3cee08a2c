"""Turns a repair into an engine's launch flags, for those who cannot edit the model."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from endmark.checks.model import ResolvedModel
from endmark.engines.profile import Ends
from endmark.engines.registry import PROFILES
from endmark.errors import EndmarkError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Edit, Metadata
from endmark.formats.gguf.values import ValueType
from endmark.formats.hf.chat_templates import TemplateInFile
from endmark.formats.hf.malformed import CleanedFile
from endmark.repair.cache import cache_folder
from endmark.repair.copy import staged

_OVERRIDE_TYPES = {ValueType.UINT32: "int", ValueType.BOOL: "bool", ValueType.STRING: "str"}
# --override-kv holds 127 bytes, and new builds split it at commas.
_OVERRIDE_WORD = re.compile(r"[\w.-]{1,127}", re.ASCII)


def has_flag_for(edit: Edit, edited: Metadata) -> bool:
    """Whether the engine can be made to act on `edit` while the file stays as it is."""
    if edit.key.startswith(keys.CHAT_TEMPLATE) and edit.key != keys.RERANK_PROMPT:
        # A template that is given at launch displaces the one other that llama.cpp reads.
        return keys.CHAT_TEMPLATE in edited.values and "tool_use" not in edited.chat_templates
    if edit.key in keys.STOP_LISTS:
        return True  # It reads neither.
    if edit.value is None or edit.value.type not in _OVERRIDE_TYPES:
        return False
    return all(_OVERRIDE_WORD.fullmatch(word) for word in (edit.key, str(edit.value.data)))


def override_flags(edit: Edit) -> list[str]:
    if (value := edit.value) is None or edit.key.startswith(keys.CHAT_TEMPLATE) or edit.key in keys.STOP_LISTS:
        return []
    spelled = str(value.data).lower() if value.type is ValueType.BOOL else value.data
    return ["--override-kv", f"{edit.key}={_OVERRIDE_TYPES[value.type]}:{spelled}"]


def launch_flags(
    before: ResolvedModel, after: ResolvedModel, edits: Sequence[Edit], engines: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    found = {}
    for engine in engines:
        with suppress(OSError, EndmarkError):  # Without a cache for the files that they name, there are none.
            if not before.view(engine).unknown and (flags := _flags(before, after, edits, engine)):
                found[engine] = tuple(flags)
    return found


def _flags(before: ResolvedModel, after: ResolvedModel, edits: Sequence[Edit], engine: str) -> list[str]:
    """None at all unless they say the whole repair."""
    profile, flags, stop = PROFILES[engine], [], list(after.needed.stop)
    if any(isinstance(edit, CleanedFile | TemplateInFile) for edit in edits):
        return []
    if profile.takes_keys:
        if before.facts.is_hf_folder or not all(has_flag_for(edit, after.metadata) for edit in edits):
            return []
        flags = [word for edit in edits for word in override_flags(edit)]
    elif profile.end_flags is None or not before.generates or before.differences(engine).of("stop", "text", "mid-turn"):
        return []
    elif missing := [token for token in stop if token not in before.view(engine).applied.stop]:
        texts = list(map(before.vocabulary.text, missing))
        flags = profile.end_flags(Ends(stop, texts, lambda: _generation_folder(before, missing)))
    template = after.metadata.text(keys.CHAT_TEMPLATE)
    if template != before.metadata.text(keys.CHAT_TEMPLATE) and (profile.takes_keys or before.facts.is_hf_folder):
        if profile.template_flag is None:
            return []
        flags += [profile.template_flag, str(_cached("chat_template.jinja", template.encode()))]
    return flags


def _generation_folder(resolved: ResolvedModel, missing: list[int]) -> Path:
    from endmark.repair.folder.contents import Draft

    draft = Draft(resolved)
    draft.change_ends(missing)
    (content,) = draft.changed().values()
    return _cached("generation_config.json", content or b"").parent


def _cached(name: str, content: bytes) -> Path:
    path = cache_folder() / f"launch-{hashlib.sha256(content).hexdigest()[:16]}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path, len(content), force=True) as partial:
        partial.write_bytes(content)
    return path
