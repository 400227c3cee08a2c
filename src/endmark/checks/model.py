"""One model: what it needs, and how any engine reads it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from endmark.checks.bos_eos.needed import resolve_end, resolve_pair, resolve_prompt
from endmark.checks.identified import IdentifiedModel
from endmark.checks.kind import other_task, resolve_dense_layers, resolve_kind, resolve_pooling, source_lacks_the_head
from endmark.checks.stop.needed import Stops, before_answer, resolve_stops, why_no_end
from endmark.checks.tokenizer.needed import follows_known_vocabulary, resolve_tokenizer, source_departure
from endmark.contract.compare import Differences, compare
from endmark.contract.values import GENERATORS, Evidence, NeededContract
from endmark.engines import registry
from endmark.engines.profile import View
from endmark.engines.templates import in_gguf, in_source
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Edit
from endmark.formats.loaded_model import LoadedModel


class ResolvedModel:
    def __init__(self, loaded: LoadedModel) -> None:
        self.facts = facts = (
            loaded if isinstance(loaded, IdentifiedModel) else _with_fitting_source(IdentifiedModel(**vars(loaded)))
        )
        self.metadata, self.vocabulary = facts.metadata, facts.metadata.vocabulary
        self.source = facts.source.source if facts.source else None
        self.kind, self._kind_evidence = resolve_kind(facts)
        self.other_task = other_task(facts)
        self.generates = self.kind in GENERATORS
        self.source_is_a_parent = self.kind == "reranker" and source_lacks_the_head(facts)
        self.prefix, self.suffix = resolve_end(facts, self.kind, "prefix"), resolve_end(facts, self.kind, "suffix")
        self.stops = resolve_stops(facts, self.kind == "chat", self.prefix.tokens) if self.generates else Stops()
        self.turns = self.stops.turns
        self.source_departure = source_departure(facts)
        self.needed = self._needed()

    @property
    def sets_source_tokenizer_aside(self) -> bool:
        """Whether it is damaged for certain, or the user has overruled it."""
        is_damaged = self.source is not None and self.source.tokenizer.contradiction is not None
        return is_damaged or (self.source is not None and self.facts.is_overridden(keys.PRE_TOKENIZER))

    @property
    def doubts_source_tokenizer(self) -> bool:
        """Whether an engine is not at fault for giving other ids than it."""
        is_outweighed = self.source_departure is not None and follows_known_vocabulary(self.facts)
        return is_outweighed or self.sets_source_tokenizer_aside

    def edited(self, edits: Iterable[Edit]) -> "ResolvedModel":
        return ResolvedModel(self._facts_after(edits))

    def view(self, engine: str, edits: Iterable[Edit] = ()) -> View:
        """How `engine` reads the model, after `edits` if any are given."""
        return registry.view(engine, self._facts_after(edits), self.kind)

    def differences(self, engine: str, edits: Iterable[Edit] = ()) -> Differences:
        return compare(self.needed, self.view(engine, edits).applied)

    def _facts_after(self, edits: Iterable[Edit]) -> IdentifiedModel:
        edits, packaging, source = list(edits), self.facts.packaging, self.facts.source
        metadata = self.metadata.edited(edits)
        return replace(
            self.facts,
            metadata=metadata,
            source=source and source._replace(vocabulary=metadata.vocabulary),
            packaging=packaging and packaging.edited(edits),
        )

    def _needed(self) -> NeededContract:
        facts, kind, stops = self.facts, self.kind, self.stops
        prompt, answers, prompt_evidence = resolve_prompt(facts, kind)
        pooling, pooling_evidence = resolve_pooling(facts, kind)
        stated, stop = self.source.pooling if self.source else None, tuple(sorted(stops.reasons))
        attention = self.source.is_bidirectional if self.source else None
        resolved: dict[str, tuple[Any, list[Evidence]]] = {
            "kind": (kind, [self._kind_evidence]),
            "prefix": (self.prefix.tokens, self.prefix.evidence),
            "suffix": (self.suffix.tokens, self.suffix.evidence),
            "pair": (None, []) if prompt else resolve_pair(facts, kind),
            "stop": (stop, [reason for token in stop for reason in stops.reasons[token]]),
            "eos": (stops.eos, [] if stops.eos is None else stops.reasons[stops.eos][:1]),
            "pooling": (pooling, pooling_evidence),
            "prompt": (prompt, prompt_evidence),
            "dense_layers": resolve_dense_layers(facts),
            "tokenizer": (
                resolve_tokenizer(facts, frozenset({*stop, *self.turns.delimiters}), self.source_departure),
                [],
            ),
            "is_bidirectional": (attention is not None, [attention] if attention else []),
        }
        return NeededContract(
            **{name: value for name, (value, _) in resolved.items()},
            evidence={name: tuple(evidence) for name, (_, evidence) in resolved.items()},
            answers=answers,
            template=in_source(facts) or in_gguf(facts, facts.own_rendering, self.prefix.tokens),
            before_answer=before_answer(facts, stops),
            rules_out_prefix=self.source is not None and self.prefix.known and not self.prefix.tokens,
            alternatives=stops.alternatives,
            why_no_end=partial(why_no_end, facts, self.turns),
            opening=self.turns.opening if kind == "chat" and facts.rendering and not facts.rendering.failure else None,
            markers=self.turns.delimiters,
            pools_prompt=stated is None or stated.includes_prompt or pooling == "last",
        )


def _with_fitting_source(facts: IdentifiedModel) -> IdentifiedModel:
    """Source files that only lie beside a GGUF never change its kind, and are set aside if they would."""
    if not facts.source or facts.source.named or not (declared := facts.source.source.declared):
        return facts
    alone = replace(facts, source=None)
    if declared[0] == (kind := resolve_kind(alone)[0]):
        return facts
    cause = f"they describe a model of the kind {declared[0]}, and the GGUF is of the kind {kind}"
    ignored = f"{cause}; name them with --source if they are its own"
    return replace(alone, ignored_source=ignored, lies_beside_a_retriever=True)
