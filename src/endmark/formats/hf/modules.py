"""Reads modules.json of a sentence-transformers model, and the configs of its Pooling and Dense modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from endmark.formats.hf.files import Files, Node, read_json
from endmark.models.hf_classes import SENTENCE_CONFIG_NAMES

_MAX_MODULES = 64
# Each pooling mode, with its older boolean key, in the order in which their results are concatenated.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class Dense(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool
    activation: str
    adds_input: bool
    is_per_token: bool


class Prompts(NamedTuple):
    """The task prompts that are put before an input, by name, and the name of the default one."""

    named: Mapping[str, str]
    default: str | None

    @property
    def default_text(self) -> str:
        return self.named.get(self.default or "", "")


@dataclass(frozen=True)
class Module:
    type: str
    """The class name alone, because its package differs between versions."""
    folder: str
    dense: Dense | None = None


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    includes_prompt: bool
    file: str

    @property
    def name(self) -> str:
        return "+".join("last" if mode == "lasttoken" else mode for mode in self.modes)


def read_modules(files: Files) -> tuple[Module, ...]:
    listing = read_json(files, "modules.json")
    if len(listing.get(list, [])) > _MAX_MODULES:
        raise listing.wrong(f"a list of at most {_MAX_MODULES} modules")
    return tuple(_module(files, entry) for entry in listing.items())


def transformer_folder(modules: tuple[Module, ...]) -> str:
    return next((module.folder for module in modules if module.type == "Transformer"), "")


def read_module_config(files: Files, folder: str) -> Node:
    """The settings of the Transformer module."""
    configs = (read_json(files, f"{folder}sentence_{stem}_config.json") for stem in SENTENCE_CONFIG_NAMES)
    return next((config for config in configs if config.value), Node(None, f"{folder}sentence_bert_config.json"))


def _module(files: Files, entry: Node) -> Module:
    kind, folder = class_name(entry["type"].require(str)), entry["path"].relative_path()
    if kind != "Dense":
        return Module(kind, folder)
    config = read_json(files, folder + "config.json")
    sizes = config["in_features"].get(int, 0), config["out_features"].get(int, 0)
    activation = class_name(config["activation_function"].get(str, "Tanh"))
    has_bias, adds_input = config["bias"].get(bool, True), config["use_residual"].get(bool, False)
    is_per_token = config["module_input_name"].value == "token_embeddings"
    return Module(kind, folder, Dense(*sizes, has_bias, activation, adds_input, is_per_token))


def class_name(path: str) -> str:
    return path.rpartition(".")[2]


def read_prompts(config: Node) -> Prompts:
    named = {name: config["prompts"][name].get(str, "") for name in config["prompts"].get(dict, {})}
    return Prompts(named, config["default_prompt_name"].get(str, "") or None)


def read_pooling(files: Files, modules: tuple[Module, ...]) -> Pooling | None:
    folder = next((module.folder for module in modules if module.type == "Pooling"), None)
    if folder is None:
        return None
    config = read_json(files, folder + "config.json")
    if not config:
        return None
    return Pooling(_modes(config), config["include_prompt"].get(bool, True), config.file)


def _modes(config: Node) -> tuple[str, ...]:
    named = config["pooling_mode"].one_or_more()
    for mode in named:
        if mode.require(str) not in _MODES:
            raise mode.wrong("one of " + ", ".join(_MODES))
    flagged = (mode for mode, key in _MODES.items() if config[f"pooling_mode_{key}"].get(bool, False))
    return tuple(mode.require(str) for mode in named) or tuple(flagged) or ("mean",)


def pooling_settings(name: str) -> dict[str, bool]:
    """The `pooling_mode_*` booleans for a `Pooling.name`. Every version of sentence-transformers reads these."""
    return {f"pooling_mode_{key}": mode.removesuffix("token") in name.split("+") for mode, key in _MODES.items()}
