"""Describes a model's contract."""

from collections.abc import Mapping
from dataclasses import dataclass

from endmark.checks.kind import unhandled_task
from endmark.checks.resolve import resolve
from endmark.contract.values import Contract, Evidence, Kind, named_ids
from endmark.engines.registry import PROFILES
from endmark.errors import NotAModel
from endmark.formats.gguf import keys
from endmark.formats.gguf.overrides import Overrides
from endmark.formats.hf.tasks import not_handled
from endmark.locate.loader import Name, load_one

# The keys of `Description.evidence`, which JSON output has too.
_ASPECTS_OF_EVIDENCE = {
    **{name: name for name in ("prefix", "suffix", "pair", "stop", "eos", "pooling")},
    "prompt": "rerank.prompt",
    "tokenizer": "tokenizer",
    "looks_both_ways": "pooling.attention",
}


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a model needs, why, and what each engine will do."""

    model: str
    kind: Kind
    contract: Contract
    evidence: Mapping[str, tuple[Evidence, ...]]
    """By the name of the contract's field, and `kind`."""
    engines: Mapping[str, Contract]
    unknown_engines: Mapping[str, str]
    """The engines whose entry in `engines` is empty because nothing can be said, each with the reason."""
    tokens: Mapping[int, str]
    """The text of every id named above."""
    source_hint: str | None
    """The base model that the file names. It is often the source's parent, and not the source."""


def show(
    model: Name, *, source: Name | None = None, overrides: Overrides | None = None, revision: str | None = None
) -> Description:
    """Resolve a model's contract, and say what every engine will do with it."""
    located = load_one(model, source, overrides, revision)
    resolved = resolve(located.loaded)
    # Any other encoder can still be run for its vectors.
    if (task := unhandled_task(resolved)) and resolved.kind != "embedding":
        raise NotAModel(located.name, not_handled(task))
    views, contract, vocabulary = (
        [resolved.view(name) for name in PROFILES],
        resolved.needed.public(),
        resolved.vocabulary,
    )
    engines = {view.name: view.applied.public() for view in views}
    ids = named_ids(contract).union(*map(named_ids, engines.values()))
    evidence = {field: resolved.needed.evidence(aspect) for field, aspect in _ASPECTS_OF_EVIDENCE.items()}
    return Description(
        model=located.name,
        kind=resolved.kind,
        contract=contract,
        evidence={"kind": (resolved.kind_evidence,), **evidence},
        engines=engines,
        unknown_engines={view.name: str(view.failure) for view in views if view.failure},
        tokens={token: vocabulary.text(token) for token in sorted(ids) if token in vocabulary},
        source_hint=None if resolved.source else resolved.metadata.text(keys.BASE_MODEL_URL) or None,
    )
