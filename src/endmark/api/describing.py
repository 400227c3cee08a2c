"""Describes a model's contract."""

from collections.abc import Mapping
from dataclasses import dataclass

from endmark.checks.model import ResolvedModel
from endmark.contract.values import Contract, Evidence, Kind, named_ids, plain
from endmark.engines.registry import PROFILES
from endmark.errors import NotAModel
from endmark.formats.gguf import keys
from endmark.formats.gguf.overrides import Overrides
from endmark.formats.hf.tasks import not_handled
from endmark.locate.loader import Name, load_one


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
    """The base model that the file names. It is often the source's parent, so it is never used."""


def show(
    model: Name, *, source: Name | None = None, overrides: Overrides | None = None, revision: str | None = None
) -> Description:
    """Resolve a model's contract, and set every engine's reading beside it."""
    located = load_one(model, source, overrides, revision)
    resolved = ResolvedModel(located.loaded)
    # Any other encoder can still be run for its vectors.
    if resolved.other_task and resolved.kind != "embedding":
        raise NotAModel(located.name, not_handled(resolved.other_task))
    views = [resolved.view(name) for name in PROFILES]
    ids = named_ids(resolved.needed).union(*(named_ids(view.applied) for view in views))
    return Description(
        model=located.name,
        kind=resolved.kind,
        contract=plain(resolved.needed),
        evidence={name: said for name, said in resolved.needed.evidence.items() if name != "dense_layers"},
        engines={view.name: plain(view.applied) for view in views},
        unknown_engines={view.name: view.unknown for view in views if view.unknown},
        tokens={token: resolved.vocabulary.text(token) for token in sorted(ids) if token in resolved.vocabulary},
        source_hint=None if resolved.source else resolved.metadata.text(keys.BASE_MODEL_URL) or None,
    )
