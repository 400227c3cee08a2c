"""Everything that was read about a model, before anything is concluded from it."""

import re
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


class GoTemplate(NamedTuple):
    """An Ollama template. One that endmark wrote has the probes' placeholders for BOS and EOS."""

    text: str
    rendering: Rendering

    def reads(self, field: str) -> bool:
        return re.search(rf"\.{field}\b", self.text) is not None


@dataclass(frozen=True)
class ModelfilePatch(NonKeyPatch):
    """A change to the Modelfile of a repaired model."""

    sets_template: bool = False
    template: GoTemplate | None = None
    stops: tuple[str, ...] = ()

    @classmethod
    def without_template(cls) -> "ModelfilePatch":
        return cls("TEMPLATE", "a Modelfile without TEMPLATE", sets_template=True)

    @classmethod
    def with_template(cls, template: GoTemplate) -> "ModelfilePatch":
        shown = "a Modelfile whose TEMPLATE renders plain chats as the GGUF's template does"
        return cls("TEMPLATE", shown, sets_template=True, template=template)

    @classmethod
    def without_stops(cls, stops: list[str]) -> "ModelfilePatch":
        shown = f"a Modelfile without the stop parameters {listed(map(excerpt, stops))}"
        return cls(f"PARAMETER stop {stops}", shown, stops=tuple(stops))

    def kept(self, stop_strings: Iterable[str]) -> tuple[str, ...]:
        return tuple(text for text in stop_strings if text not in self.stops)


class OllamaSettings(NamedTuple):
    """What an Ollama manifest adds to the GGUF: stop strings, a Go template and a system prompt."""

    stop_strings: tuple[str, ...]
    template: GoTemplate | None
    has_renderer: bool
    """Whether Ollama renders its chats with built-in code."""
    system: str = ""
    least_release: str = ""
    """The oldest Ollama that it allows, such as 0.30.0."""

    @property
    def rendering(self) -> Rendering | None:
        return self.template.rendering if self.template else None

    @property
    def has_chat_format(self) -> bool:
        """A bare `{{ .Prompt }}` is what Ollama gives a model without one."""
        return self.has_renderer or bool(self.rendering and self.rendering.chats.get(ONE_TURN, "").strip() != QUESTION)

    def edited(self, patches: Iterable[Patch]) -> "OllamaSettings":
        manifest = self
        for patch in (patch for patch in patches if isinstance(patch, ModelfilePatch)):
            manifest = manifest._replace(stop_strings=patch.kept(manifest.stop_strings))
            if patch.sets_template:
                manifest = manifest._replace(template=patch.template)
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
    failed_lookup: str = ""
    """Why no source was found, if one was looked for."""
    renderings: Mapping[frozenset[tuple[str, str]], Rendering | None] = field(default_factory=dict)
    """Of every set of templates that the file has, or that a repair may give it."""
    requested: tuple[Patch, ...] = ()
    """What the user wants written, by `--from` and `--template`. A repair starts with these."""
    hyperparameters_of_other: tuple[Patch, ...] = ()
    """The keys of the file that `--from` names, which it does not take."""
    has_chosen_template: bool = False
    lenient: bool = False
    manifest: OllamaSettings | None = None
    go_templates: Mapping[frozenset[tuple[str, str]], GoTemplate | str] = field(default_factory=dict)
    """For a model with a manifest: the Go template that renders like each of `renderings`, or why there is none."""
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
    def relative(self) -> "Source | None":
        """The whole source if it is only a relative, whereas `source` has just what a relative is evidence for."""
        return self.matched_source.withheld if self.matched_source else None

    @property
    def source_is_relative(self) -> bool:
        """Whether the source has other weights, so that its pooling, head and dense layers are not used."""
        return self.relative is not None

    @property
    def own_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.metadata.chat_templates.items()))

    @property
    def go_template(self) -> GoTemplate | str:
        return self.go_templates.get(frozenset(self.metadata.chat_templates.items()), "the GGUF has no chat template")

    @property
    def source_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.source.templates.items())) if self.source else None
