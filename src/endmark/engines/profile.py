"""What an engine profile is. Other layers read these fields, and never test an engine's name."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from endmark.advice import Advice, Command
from endmark.contract.values import AppliedContract, Kind
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import shapes
from endmark.formats.template.probes import Rendering

TemplateLoader: TypeAlias = Literal["tokenizer", "processor"]
SERVE = Advice("this cannot be fixed in GGUF metadata, but ", Command("serve"), " corrects it")


class CannotPredict(Exception):
    """Nothing can be said of this model in this engine. The message says why."""


class UnknownTokenizer(CannotPredict):
    """The engine will not load the file, because it does not know its `tokenizer.ggml.model`."""


class EngineView(NamedTuple):
    """How one engine reads one model. Rules see only `applied`; the rest is for preconditions and for writers."""

    applied: AppliedContract
    llama_vocab: LlamaVocab | None = None
    """Set for the engines that are built on llama.cpp."""
    id_keys: tuple[str, ...] = ()
    """The GGUF's token id keys that it reads."""
    stop_list_key: str | None = None
    """A key with a list of stop tokens, for an engine that otherwise reads only the EOS key."""
    suffix_key: str = keys.EOS
    """The key of the token that it appends."""
    template_loaders: tuple[TemplateLoader, ...] = ("tokenizer",)
    """Whose chat template it may use, where a source's tokenizer and processor have different ones."""
    failure: CannotPredict | None = None
    """Why nothing can be said. Every aspect of `applied` is then unknown."""

    @property
    def name(self) -> str:
        return self.applied.engine

    def updated(self, values: dict[str, object]) -> "EngineView":
        return self._replace(applied=self.applied.updated(values))


class StopOverride(NamedTuple):
    """The right stop tokens, in each form that a launch flag may take."""

    ids: list[int]
    missing_texts: list[str]
    generation_folder: Callable[[], Path]
    """Writes a corrected generation_config.json, and gives its folder."""


class ScoreSettings(NamedTuple):
    """What launch flags must say of a reranker that is scored by two tokens."""

    yes: str
    no: str
    has_head: bool
    """Whether the weights have a classifier already."""
    template_file: Path
    """The prompt, as a chat template for a query and a document."""


class Profile(NamedTuple):
    name: str
    read: Callable[[LoadedModel, Kind], EngineView]
    stop_advice: Callable[[list[int]], Advice] = lambda _: SERVE
    """Given the stop tokens, what makes the engine stop where no edit does."""
    overrides_keys: bool = False
    """Whether a launch flag can override a GGUF's keys."""
    stop_flags: Callable[[StopOverride], list[str]] | None = None
    template_flag: str | None = None
    flags_note: str = ""
    """What whoever uses its launch flags must know."""
    runs_hf_folders: bool = False
    """Whether it runs a Hugging Face folder as it is. Such engines are the default for a folder."""
    runs_manifests: bool = False
    """Whether it obeys an Ollama manifest. Such engines are the default for a model that has one."""
    passes_on: Callable[[str, Rendering], Iterable[str]] = lambda *_: shapes.ALL
    """Given a chat template and its rendering: the shapes of message that reach the template unnormalised."""
    score_flags: Callable[[ScoreSettings], list[str]] | None = None
    """For an engine that gives a yes/no reranker its prompt only by launch flags."""
    upgrade: str = "use a newer release"
    """What helps against a fault that only its older releases have."""
    only_if_chosen: bool = False
    """Whether it is checked only when the user names it, as an older build is."""
