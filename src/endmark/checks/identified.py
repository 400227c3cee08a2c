"""A loaded model, with its family and vocabulary recognised. What it needs is worked out from this."""

from dataclasses import dataclass
from functools import cached_property

from endmark.contract.values import Evidence, Known, Unknown
from endmark.contract.vocabulary import Vocabulary
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.vocab import LlamaVocab, load_vocab
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template.probes import Rendering
from endmark.models.families import Family, find_family
from endmark.models.vocabularies import KnownVocabulary, recognise


@dataclass(frozen=True, kw_only=True)
class IdentifiedModel(LoadedModel):
    has_adjacent_embedder_files: bool = False
    """Whether the files beside the GGUF describe an embedder or a reranker, though the GGUF is neither."""

    @property
    def vocabulary(self) -> Vocabulary:
        return self.metadata.vocabulary

    @cached_property
    def stated(self) -> Metadata:
        """The file's keys, with the user's `--set` applied."""
        return self.metadata.edited(self.overrides)

    @cached_property
    def family(self) -> Family | None:
        metadata = self.metadata
        return find_family(metadata.architecture, metadata.names, self.vocabulary, keys.CLASSIFIER in metadata.tensors)

    @property
    def known_vocabulary(self) -> KnownVocabulary | None:
        return recognise(self.vocabulary)

    @cached_property
    def llama_vocab(self) -> LlamaVocab | None:
        """The stated keys, with the newest llama.cpp's defaults filled in. Those defaults are part of the format."""
        return load_vocab(self.stated, NEWEST)

    @property
    def always_adds_tokens(self) -> bool:
        """Whether the tokenizer adds BOS and SEP whatever the flags say, as WordPiece does."""
        return self.llama_vocab is not None and self.llama_vocab.always_adds_tokens

    @property
    def has_named_source(self) -> bool:
        """Whether there is a source that was named or looked up, and not only files that lie beside the GGUF."""
        return self.matched_source is not None and self.matched_source.named

    @property
    def rendering(self) -> Rendering | None:
        return self.own_rendering or self.source_rendering

    @property
    def may_be_a_retriever(self) -> bool:
        return self.has_adjacent_embedder_files or self.metadata.names.suggest_retriever

    def is_overridden(self, *keys: str) -> bool:
        return any(patch.key in keys for patch in self.overrides)

    def key_evidence(self, key: str, said: str) -> Evidence:
        if self.is_overridden(key):
            return Evidence("--set", key, said)
        if key not in self.stated.values:
            return Evidence("engine default", key, said)
        return Evidence("converted GGUF" if self.is_hf_folder else "GGUF", key, said)

    def family_evidence(self, said: str) -> Evidence:
        assert self.family is not None
        return Evidence("known family", self.family.name, f"{said} (see {self.family.citation})")

    def unverified(self, assumed: Known | None = None, why: str = "the source's files do not say") -> Unknown:
        """For a need that only a source could state. `why` is the reason if there is one."""
        if self.source is None:
            search = f" (none was found: {self.failed_lookup})" if self.failed_lookup else ", or try --source auto"
            why = f"there is no source model to compare with; name it with --source{search}"
        return Unknown(why, "source", assumed)
