"""Everything that was read about a model, before anything is concluded from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from endmark.formats.gguf.metadata import Metadata, NonKeyPatch, Patch
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.template.chats import ONE_TURN
from endmark.formats.template.probes import QUESTION, Rendering
from endmark.formats.token_rows import TokenRows
from endmark.text import excerpt, listed

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source


@dataclass(frozen=True)
class ModelfilePatch(NonKeyPatch):
    """Something that the Modelfile of a repaired model leaves out."""

    drops_template: bool = False
    stops: tuple[str, ...] = ()

    @classmethod
    def without_template(cls) -> "ModelfilePatch":
        return cls("TEMPLATE", "a Modelfile without TEMPLATE, so that the GGUF's applies", drops_template=True)

    @classmethod
    def without_stops(cls, stops: list[str]) -> "ModelfilePatch":
        shown = f"a Modelfile without the stop parameters {listed(map(excerpt, stops))}"
        return cls(f"PARAMETER stop {stops}", shown, stops=tuple(stops))

    def kept(self, stop_strings: Iterable[str]) -> tuple[str, ...]:
        return tuple(text for text in stop_strings if text not in self.stops)


class OllamaSettings(NamedTuple):
    """What an Ollama manifest adds to the GGUF: stop strings, a Go template and a system prompt."""

    stop_strings: tuple[str, ...]
    rendering: Rendering | None
    """Of its Go template."""
    replaces_template: bool
    system: str = ""

    @property
    def has_chat_format(self) -> bool:
        """A bare `{{ .Prompt }}` is what Ollama gives a model without one."""
        prompt = self.rendering.chats.get(ONE_TURN, "") if self.rendering else ""
        return self.replaces_template and prompt.strip() != QUESTION

    def edited(self, patches: Iterable[Patch]) -> "OllamaSettings":
        manifest = self
        for patch in (patch for patch in patches if isinstance(patch, ModelfilePatch)):
            manifest = manifest._replace(stop_strings=patch.kept(manifest.stop_strings))
            if patch.drops_template and manifest.rendering:
                manifest = manifest._replace(rendering=None, replaces_template=False)
        return manifest


class OutputTable(NamedTuple):
    """What is known of the table from which a model chooses its next token."""

    rows: TokenRows | None = None
    trained_tokens: frozenset[int] = frozenset()
    """Those whose rows an adapter trains, whatever `rows` has for them."""
    why_unread: str = ""


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    metadata: Metadata
    """The file as it is."""
    overrides: tuple[Patch, ...] = ()
    """The patches of `--set`, which outrank all other evidence."""
    matched_source: MatchedSource | None = None
    """The source model, with its tokens matched to this vocabulary."""
    files_beside: frozenset[str] = frozenset()
    """Which of the three Hugging Face configs lie beside the GGUF."""
    ignored_source: str | None = None
    """Why the files beside the GGUF were not used."""
    renderings: Mapping[frozenset[tuple[str, str]], Rendering | None] = field(default_factory=dict)
    """Of every set of templates that the file has, or that a repair may give it."""
    requested: tuple[Patch, ...] = ()
    """What the user wants written, by `--from` and `--template`. A repair starts with these."""
    has_chosen_template: bool = False
    lenient: bool = False
    manifest: OllamaSettings | None = None
    can_add_tensors: bool = True
    """False for a split model and for a repair in place."""
    source_rows: int | None = None
    """For a Hugging Face folder, the rows of its embedding table."""
    is_hf_folder: bool = False
    """Whether the model is a Hugging Face folder or repository. `metadata` is then what conversion would give."""
    output_table: OutputTable | None = None
    """For a Hugging Face folder with a chat template."""
    base: "Source | None" = None
    """The model that a Hugging Face folder was fine-tuned from, if `--source` or an adapter names it."""
    why_base_unread: str = ""
    borrows_tokenizer: bool = False
    """Whether it is an adapter without a tokenizer, so that its base's applies."""
    pre_tokenizer_hashes: tuple[str, ...] = ()
    """For a Hugging Face folder: those that llama.cpp's converter may compute. Empty if unknown or not needed."""
    by_processor: "LoadedModel | None" = None
    """For a source whose processor has another chat template than its tokenizer: the model with that one."""

    @property
    def source(self) -> "Source | None":
        return self.matched_source.source if self.matched_source else None

    @property
    def own_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.metadata.chat_templates.items()))

    @property
    def source_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.source.templates.items())) if self.source else None
