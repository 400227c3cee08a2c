"""What a profile is. Rules read these fields, and never an engine's name."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from endmark.contract.values import AppliedContract, Kind
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel

TemplateLoader: TypeAlias = Literal["tokenizer", "processor"]


class Unknown(Exception):
    """Nothing can be said of this model in this engine. The message says why."""


class Refused(Unknown):
    """The engine will not load the file, as it does not know its kind of tokenizer."""


class View(NamedTuple):
    """One engine's reading of one model."""

    applied: AppliedContract = AppliedContract()
    llama_vocab: LlamaVocab | None = None
    """Set for the engines that are built on llama.cpp."""
    id_keys: tuple[str, ...] = ()
    """The GGUF's id keys that it reads. Without any, no edit to a GGUF reaches it."""
    stop_list_key: str | None = None
    """A list of further ends, where it counts on the EOS key alone."""
    suffix_key: str = keys.EOS
    runs_own_template: bool = True
    """False where a template from elsewhere displaces the model's."""
    has_own_jinja: bool = False
    template_loaders: tuple[TemplateLoader, ...] = ("tokenizer",)
    """Whose chat template it may use, where a source's tokenizer and processor have different ones."""
    name: str = ""
    unknown: str | None = None
    """Why nothing can be said. `applied` is then empty."""
    is_refused: bool = False

    @property
    def stop_keys(self) -> list[str]:
        return [key for key in self.id_keys if key in keys.STOP_SLOTS]


class Ends(NamedTuple):
    """A stop set, in each form that a flag may take."""

    ids: list[int]
    missing_texts: list[str]
    generation_folder: Callable[[], Path]
    """Writes a corrected generation config."""


class Profile(NamedTuple):
    name: str
    read: Callable[[LoadedModel, Kind], View]
    stop_cure: str = "no key cures it; `endmark serve` does"
    """What makes it stop where no edit does. `{ids}` stands for the stop set."""
    takes_keys: bool = False
    """Whether it can be told a GGUF's keys at launch."""
    end_flags: Callable[[Ends], list[str]] | None = None
    template_flag: str | None = None
    flags_note: str = ""
    """What whoever uses its launch flags must know."""
    runs_sources: bool = False
    """Whether it runs a source folder as it is. Such engines are the default for one."""
    runs_packages: bool = False
    """Whether it is the default for a model that has a manifest."""
    only_if_chosen: bool = False
    """An older build, say, of which those who did not choose it need not hear."""
