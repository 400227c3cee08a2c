"""One model: what it needs, and how any engine reads it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from endmark.checks.added_tokens import AddedIds
from endmark.checks.identified import IdentifiedModel
from endmark.checks.kind import source_lacks_the_head
from endmark.checks.stop.needed import StopTokens
from endmark.checks.stop.turns import Turns
from endmark.checks.tokenizer.needed import follows_known_vocabulary
from endmark.checks.untrained.rows import UntrainedToken
from endmark.contract.compare import Comparison, compare
from endmark.contract.tokenizer import Mismatch
from endmark.contract.values import GENERATORS, Evidence, Kind, NeededContract
from endmark.engines import registry
from endmark.engines.profile import EngineView
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Patch


@dataclass(frozen=True, kw_only=True)
class ResolvedModel(IdentifiedModel):
    """`resolve.py` makes it. Its fields are what several aspects build on."""

    kind: Kind
    kind_evidence: Evidence
    prefix: AddedIds
    suffix: AddedIds
    stops: StopTokens
    source_tokenizer_mismatch: Mismatch | None
    """Where the source splits text unlike the well-known vocabulary whose tokens it has."""
    untrained: UntrainedToken | None
    """The token with which the chat template ends an answer, if the weights show that it was never trained."""
    needed: NeededContract

    @property
    def generates(self) -> bool:
        return self.kind in GENERATORS

    @property
    def turns(self) -> Turns:
        return self.stops.turns

    @property
    def source_is_base_model(self) -> bool:
        """Whether the source is a relative, or the file is a reranker and its source only an embedder."""
        return self.source_is_relative or (self.kind == "reranker" and source_lacks_the_head(self))

    @property
    def ignores_source_tokenizer(self) -> bool:
        """Whether the source's tokenizer is damaged for certain, or the user has overruled it."""
        source = self.source
        return source is not None and bool(source.tokenizer.contradiction or self.is_overridden(keys.PRE_TOKENIZER))

    @property
    def distrusts_source_tokenizer(self) -> bool:
        """Whether an engine is not at fault for giving other ids than the source's tokenizer."""
        is_outweighed = self.source_tokenizer_mismatch is not None and follows_known_vocabulary(self)
        return is_outweighed or self.ignores_source_tokenizer

    def patched(self, patches: Iterable[Patch]) -> IdentifiedModel:
        """The model as it would be read after `patches`, not yet resolved."""
        patches, matched = list(patches), self.matched_source
        metadata = self.metadata.edited(patches)
        return replace(
            IdentifiedModel(**{each.name: getattr(self, each.name) for each in fields(IdentifiedModel)}),
            metadata=metadata,
            matched_source=matched and matched._replace(vocabulary=metadata.vocabulary),
            manifest=self.manifest and self.manifest.edited(patches),
        )

    def view(self, engine: str, patches: Iterable[Patch] = ()) -> EngineView:
        """How `engine` reads the model, after `patches` if any are given."""
        return registry.view(engine, self.patched(patches), self.kind)

    def compared_with(self, engine: str, patches: Iterable[Patch] = ()) -> Comparison:
        return compare(self.needed, self.view(engine, patches).applied)
