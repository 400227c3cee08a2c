"""Turns a repair into an engine's launch flags, for those who cannot edit the model."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from endmark.backends.flags import has_flag_for, override_flags
from endmark.errors import EndmarkError
from endmark.profiles.profile import Ends
from endmark.profiles.registry import PROFILES
from endmark.read.gguf import keys
from endmark.read.gguf.metadata import Edit
from endmark.read.source.chat_templates import TemplateInFile
from endmark.read.source.flaws import CleanedFile
from endmark.repair.cache import cache_folder
from endmark.repair.copy import staged
from endmark.resolve.case import Case


def launch_flags(
    before: Case, after: Case, edits: Sequence[Edit], engines: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    found = {}
    for engine in engines:
        with suppress(OSError, EndmarkError):  # Without a cache for the files that they name, there are none.
            if not before.view(engine).unknown and (flags := _flags(before, after, edits, engine)):
                found[engine] = tuple(flags)
    return found


def _flags(before: Case, after: Case, edits: Sequence[Edit], engine: str) -> list[str]:
    """None at all unless they say the whole repair."""
    profile, flags, stop = PROFILES[engine], [], list(after.needed.stop)
    if any(isinstance(edit, CleanedFile | TemplateInFile) for edit in edits):
        return []
    if profile.takes_keys:
        if before.facts.predicted or not all(has_flag_for(edit, after.metadata) for edit in edits):
            return []
        flags = [word for edit in edits for word in override_flags(edit)]
    elif profile.end_flags is None or not before.generates or before.differences(engine).of("stop", "text", "mid-turn"):
        return []
    elif missing := [token for token in stop if token not in before.view(engine).applied.stop]:
        texts = list(map(before.vocabulary.text, missing))
        flags = profile.end_flags(Ends(stop, texts, lambda: _generation_folder(before, missing)))
    template = after.metadata.text(keys.CHAT_TEMPLATE)
    if template != before.metadata.text(keys.CHAT_TEMPLATE) and (profile.takes_keys or before.facts.predicted):
        if profile.template_flag is None:
            return []
        flags += [profile.template_flag, str(_cached("chat_template.jinja", template.encode()))]
    return flags


def _generation_folder(case: Case, missing: list[int]) -> Path:
    from endmark.repair.folder.contents import Draft

    draft = Draft(case)
    draft.change_ends(missing)
    (content,) = draft.changed().values()
    return _cached("generation_config.json", content or b"").parent


def _cached(name: str, content: bytes) -> Path:
    path = cache_folder() / f"launch-{hashlib.sha256(content).hexdigest()[:16]}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path, len(content), force=True) as partial:
        partial.write_bytes(content)
    return path
