"""Finds the edits after which nothing fixable is left. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from endmark.checks.diagnose import Diagnosis, diagnose
from endmark.checks.model import ResolvedModel
from endmark.formats.gguf.edits import changes
from endmark.formats.gguf.metadata import Edit


@dataclass(frozen=True)
class Plan:
    edits: tuple[Edit, ...]
    before: Diagnosis
    after: Diagnosis


def plan_repair(resolved: ResolvedModel, engines: Sequence[str]) -> Plan:
    """Make one finding's edits at a time and look again, so that no two claim the same key."""
    edits = {edit.key: edit for edit in (*resolved.facts.asked, *resolved.facts.overrides)}
    tried: list[tuple[Edit, ...]] = []
    before = diagnose(resolved, engines)
    while True:
        after = diagnose(resolved.edited(edits.values()), engines) if edits else before
        repair = next((repair for repair in after.repairs if repair not in tried), None)
        if repair is None:
            return Plan(changes(resolved.metadata, edits.values()), before, after)
        tried.append(repair)
        edits |= {edit.key: edit for edit in repair}
