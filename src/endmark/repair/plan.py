"""Finds the patches after which nothing fixable is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve_patched
from endmark.formats.gguf.key_patches import changes
from endmark.formats.gguf.metadata import Patch
from endmark.repair.diagnosis import Diagnosis, diagnose
from endmark.repair.gguf.patches import Patches
from endmark.repair.patches import lenient_patches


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

    def next_step() -> Patches | None:
        # An earlier release's prelude is replaced even where no finding is left.
        steps = (requested, *after.repairs, lenient_patches(after.model) if model.lenient else ())
        return next((patches for patches in steps if patches and patches not in tried), None)

    while step := next_step():
        tried.append(step)
        if (patched := apply(after.model, step)) is not after.model:
            made |= {patch.key: patch for patch in step}
            after = diagnose(patched, engines)
    return Plan(changes(model.metadata, made.values()), before, after)
