"""What was read about a model, with what follows from it directly."""

from dataclasses import dataclass
from functools import cached_property

from endmark.contract.values import Evidence
from endmark.engines.llama_cpp import vocab
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template.probes import Rendering
from endmark.models.families import Family, find_family
from endmark.models.vocabularies import KnownVocabulary, recognise


@dataclass(frozen=True, kw_only=True)
class IdentifiedModel(LoadedModel):
    lies_beside_a_retriever: bool = False

    @cached_property
    def stated(self) -> Metadata:
        """The file's keys as the user would have them."""
        return self.metadata.edited(self.overrides)

    @cached_property
    def family(self) -> Family | None:
        metadata = self.metadata
        return find_family(
            metadata.architecture, metadata.names, metadata.vocabulary, "cls.output.weight" in metadata.tensors
        )

    @cached_property
    def known_vocabulary(self) -> KnownVocabulary | None:
        return recognise(self.metadata.vocabulary)

    @cached_property
    def llama_vocab(self) -> vocab.LlamaVocab | None:
        """The stated keys with the newest llama.cpp's defaults filled in."""
        return vocab.load(self.stated, NEWEST)

    @property
    def rendering(self) -> Rendering | None:
        return self.own_rendering or self.source_rendering

    @property
    def may_be_a_retriever(self) -> bool:
        return self.lies_beside_a_retriever or self.metadata.names.suggest_retriever

    def is_overridden(self, *keys: str) -> bool:
        return any(edit.key in keys for edit in self.overrides)

    def key_evidence(self, key: str, said: str) -> Evidence:
        if self.is_overridden(key):
            return Evidence("--set", key, said)
        if key not in self.stated.values:
            return Evidence("engine default", key, said)
        return Evidence("converted GGUF" if self.is_hf_folder else "GGUF", key, said)

    def family_evidence(self, said: str) -> Evidence:
        assert self.family is not None
        return Evidence("known family", self.family.name, f"{said} (see {self.family.citation})")
