"""Quantizations of one model that will not behave alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from endmark.checks.findings import Finding, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.diff import Behaviour, changes_between
from endmark.engines.registry import DEFAULT
from endmark.formats.gguf import keys

QUANTIZATIONS_DISAGREE = Rule("""quantizations-disagree: Files of one model will not behave alike.
    In a run over several files, those with one name, architecture and size are compared by what llama.cpp will do with
    them. Each file that is not in a clear majority gets this warning.""")
_ASK_THE_SOURCE = "check them with --source to see which is right"
_IDENTITY_KEYS = (keys.ARCHITECTURE, keys.NAME, keys.BASENAME, keys.FINETUNE, "general.version")


def identity(model: ResolvedModel) -> object:
    """What the files of one model share. None for a file that does not say which model it is."""
    metadata = model.metadata
    if model.is_hf_folder or not (metadata.text(keys.NAME) or metadata.text(keys.BASENAME)):
        return None
    sizes = (metadata.integer(metadata.key(name)) for name in ("embedding_length", "block_count"))
    return (*map(metadata.text, _IDENTITY_KEYS), *sizes, len(model.vocabulary))


def disagreements(files: Mapping[str, Behaviour], has_source: bool) -> Iterator[tuple[str, Finding]]:
    """A finding for each of one model's files that is not in a clear majority."""
    advice = "a file's other findings say if it departs from the source" if has_source else _ASK_THE_SOURCE
    groups: dict[str, list[str]] = defaultdict(list)
    for name, behaviour in files.items():
        groups[next((first for first in groups if not changes_between(files[first], behaviour)), name)].append(name)
    for first, names in groups.items():
        rival = max(filter(first.__ne__, groups), key=lambda other: len(groups[other]), default=None)
        if rival is not None and len(groups[rival]) >= len(names):
            changes = changes_between(files[first], files[rival])
            clauses = (f"{change.field}: this file {change.a}, and that one {change.b}" for change in changes)
            summary = "this file will not behave like another of the same model"
            evidence = f"it differs from {rival} in {'; '.join(clauses)}"
            finding = warning(QUANTIZATIONS_DISAGREE, summary, evidence, advice).finding([DEFAULT])
            yield from ((name, finding) for name in names)
