"""Everything that was read about a model, before any of it is weighed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from endmark.formats.gguf.metadata import Edit, Metadata, OtherEdit
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.template.chats import ONE_TURN
from endmark.formats.template.probes import QUESTION, Rendering
from endmark.text import excerpt, listed


@dataclass(frozen=True)
class ModelfileEdit(OtherEdit):
    """Something that the Modelfile of a repaired model leaves out."""

    drops_template: bool = False
    stops: tuple[str, ...] = ()

    @classmethod
    def without_template(cls) -> "ModelfileEdit":
        return cls("TEMPLATE", None, "a Modelfile without TEMPLATE, so that the GGUF's applies", drops_template=True)

    @classmethod
    def without_stops(cls, stops: list[str]) -> "ModelfileEdit":
        shown = f"a Modelfile without the stop parameters {listed(map(excerpt, stops))}"
        return cls(f"PARAMETER stop {stops}", None, shown, stops=tuple(stops))

    def kept(self, stop_strings: Iterable[str]) -> tuple[str, ...]:
        return tuple(text for text in stop_strings if text not in self.stops)


class OllamaSettings(NamedTuple):
    """What an Ollama manifest adds to the GGUF."""

    stop_strings: tuple[str, ...]
    rendering: Rendering | None
    """Of its Go template."""
    displaces_template: bool
    system: str = ""

    @property
    def has_chat_format(self) -> bool:
        """A bare `{{ .Prompt }}` is what Ollama gives a model without one."""
        prompt = self.rendering.chats.get(ONE_TURN, "") if self.rendering else ""
        return self.displaces_template and prompt.strip() != QUESTION

    def edited(self, edits: Iterable[Edit]) -> "OllamaSettings":
        packaging = self
        for edit in (edit for edit in edits if isinstance(edit, ModelfileEdit)):
            packaging = packaging._replace(stop_strings=edit.kept(packaging.stop_strings))
            if edit.drops_template and packaging.rendering:
                packaging = packaging._replace(rendering=None, displaces_template=False)
        return packaging


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    metadata: Metadata
    """The file as it is."""
    overrides: tuple[Edit, ...] = ()
    """The user's word, which outranks all else."""
    source: MatchedSource | None = None
    files_beside: frozenset[str] = frozenset()
    """Which of the three Hugging Face configs lie beside the GGUF."""
    ignored_source: str | None = None
    """Why the files beside the GGUF were not used."""
    renderings: Mapping[frozenset[tuple[str, str]], Rendering | None] = field(default_factory=dict)
    """Of every set of templates that the file has, or that a repair may give it."""
    asked: tuple[Edit, ...] = ()
    """What the user wants written, by `--from` and `--template`. A repair starts with these."""
    has_chosen_template: bool = False
    lenient: bool = False
    packaging: OllamaSettings | None = None
    can_add_tensors: bool = True
    """False for a split model and for a repair in place."""
    source_rows: int | None = None
    """For a source by itself, the rows of its embedding table."""
    is_hf_folder: bool = False
    """Whether there is no GGUF, and `metadata` is what conversion of the source would give."""
    by_processor: "LoadedModel | None" = None
    """For a source whose processor has another chat template than its tokenizer: the model with that one."""

    @property
    def own_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.metadata.chat_templates.items()))

    @property
    def source_rendering(self) -> Rendering | None:
        return self.renderings.get(frozenset(self.source.source.templates.items())) if self.source else None
