"""Finds the patches after which nothing fixable is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve_patched
from endmark.formats.gguf.key_patches import changes
from endmark.formats.gguf.metadata import Patch
from endmark.repair.diagnosis import Diagnosis, diagnose
from endmark.repair.gguf.patches import Patches


@dataclass(frozen=True)
class Plan:
    patches: Patches
    before: Diagnosis
    after: Diagnosis


def plan_repair(
    model: ResolvedModel,
    engines: Sequence[str],
    apply: Callable[[ResolvedModel, Patches], ResolvedModel] = resolve_patched,
) -> Plan:
    """Apply one finding's patches at a time and check again, so that no two findings claim the same key.

    `apply` gives the model after some patches, or the same object if they change nothing.
    """
    made: dict[str, Patch] = {}
    tried: list[Patches] = []
    before = after = diagnose(model, engines)
    requested = changes(model.metadata, {patch.key: patch for patch in (*model.requested, *model.overrides)}.values())
    while step := next((patches for patches in (requested, *after.repairs) if patches and patches not in tried), None):
        tried.append(step)
        if (patched := apply(after.model, step)) is not after.model:
            made |= {patch.key: patch for patch in step}
            after = diagnose(patched, engines)
    return Plan(changes(model.metadata, made.values()), before, after)
