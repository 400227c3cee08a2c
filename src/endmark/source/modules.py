"""The modules of a sentence-transformers model."""

from dataclasses import dataclass

from endmark.source.files import Files, Node, read_json

_MAX_MODULES = 64
# Mode names, with the old boolean key of each, in the order in which their results are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Module:
    type: str
    """The class name alone, because its package differs between versions."""
    folder: str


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
    return tuple(
        Module(entry["type"].require(str).rpartition(".")[2], entry["path"].relative_path())
        for entry in listing.items()
    )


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
