"""Describes a model's contract."""

from collections.abc import Mapping
from dataclasses import dataclass

from endmark.contract.terms import Contract, Evidence, Kind, named_ids, plain
from endmark.errors import NotAModel
from endmark.profiles.registry import PROFILES
from endmark.read.gguf import keys
from endmark.read.models import Name, load_one
from endmark.read.overrides import Overrides
from endmark.read.source.tasks import not_handled
from endmark.resolve.case import Case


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
    loaded = load_one(model, source, overrides, revision)
    case = Case(loaded.reading)
    # Any other encoder can still be run for its vectors.
    if case.other_task and case.kind != "embedding":
        raise NotAModel(loaded.name, not_handled(case.other_task))
    views = [case.view(name) for name in PROFILES]
    ids = named_ids(case.needed).union(*(named_ids(view.applied) for view in views))
    return Description(
        model=loaded.name,
        kind=case.kind,
        contract=plain(case.needed),
        evidence={name: said for name, said in case.needed.evidence.items() if name != "dense_layers"},
        engines={view.name: plain(view.applied) for view in views},
        unknown_engines={view.name: view.unknown for view in views if view.unknown},
        tokens={token: case.vocabulary.text(token) for token in sorted(ids) if token in case.vocabulary},
        source_hint=None if case.source else case.metadata.text(keys.BASE_MODEL_URL) or None,
    )
