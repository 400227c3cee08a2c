"""What the hyperparameters in a config.json mean to transformers, in the spellings of its versions 4 and 5."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from endmark.contract import hyperparameters as names
from endmark.contract.hyperparameters import Hyperparameters, RopeScaling, is_same, spelled
from endmark.contract.values import Evidence
from endmark.errors import SourceError
from endmark.formats.gguf.metadata import NonKeyPatch
from endmark.formats.hf.files import Node
from endmark.models.hyperparameters import CONFIG_DEFAULTS, ROPE_TYPE_ALIASES, TEXT_MODEL_TYPES, WITH_MSCALE_ALL_DIM
from endmark.models.transformers_4 import DEFAULT_ROPE_BASES
from endmark.text import excerpt

# The keys that are a hyperparameter by themselves, with their types.
_PLAIN: dict[str, tuple[str, type]] = {
    "max_position_embeddings": (names.CONTEXT, int),
    "sliding_window": (names.SLIDING_WINDOW, int),
    "rms_norm_eps": (names.RMS_EPSILON, float),
    "layer_norm_eps": (names.LAYER_NORM_EPSILON, float),
    "attn_logit_softcapping": (names.ATTENTION_SOFTCAP, float),
    "final_logit_softcapping": (names.FINAL_SOFTCAP, float),
    "num_experts_per_tok": (names.EXPERTS_USED, int),
    "scoring_func": (names.EXPERT_GATING, str),
    "routed_scaling_factor": (names.EXPERT_SCALE, float),
    "norm_topk_prob": (names.EXPERT_NORM, bool),
}
_OFF_IF_NULL = (names.SLIDING_WINDOW, names.ATTENTION_SOFTCAP, names.FINAL_SOFTCAP)
# Dynamic scaling starts only past the context length.
_UNSCALED = ("default", "dynamic", "mrope")
_LOCAL_BASE = "rope_local_base_freq"
_PARTIAL = "partial_rotary_factor"


@dataclass(frozen=True)
class ConfigValue(NonKeyPatch):
    """Sets one value in a config.json."""

    file: str
    path: tuple[str, ...]
    content: Any


class StatedHyperparameters(NamedTuple):
    model_type: str
    """That of the language model, in one that also takes images or sound."""
    values: Hyperparameters
    """For a model type that endmark does not know, only what the file states."""
    evidence: Mapping[str, Evidence]
    why_incomplete: str
    unread_by_version_4: tuple[ConfigValue, ...]
    """What only `rope_parameters` says, as transformers 4 spells it."""
    loses_base_in_version_5: bool
    """Whether `rope_scaling` was added beside `rope_parameters`, which transformers 5 then ignores too."""
    contradiction: str
    """Where the two spellings disagree."""

    @property
    def is_known_type(self) -> bool:
        return self.model_type in CONFIG_DEFAULTS


def language_config(config: Node) -> Node:
    return config["text_config"] if isinstance(config["text_config"].value, dict) else config


def read_hyperparameters(config: Node) -> StatedHyperparameters:
    """A value that cannot be understood keeps nothing else from being checked."""
    own = language_config(config)
    model_type = str(own["model_type"].value or TEXT_MODEL_TYPES.get(config["model_type"].get(str, ""), ""))
    reader, why_incomplete = _Reader(own, model_type), ""
    older: tuple[ConfigValue, ...] = ()
    try:
        reader.read_plain_keys()
        if reader.has_rope:
            older = tuple(reader.older_spellings())
            reader.read_rope()
    except SourceError as error:
        why_incomplete = str(error).removeprefix(f"{config.source}: ")
    has_one_table = _LOCAL_BASE not in CONFIG_DEFAULTS.get(model_type, {})
    loses_base = any(each.path[-1] == "rope_theta" for each in older) and has_one_table and own["rope_scaling"].value
    return StatedHyperparameters(
        model_type, reader.values, reader.evidence, why_incomplete, older, bool(loses_base), reader.contradiction
    )


def _number(node: Node, default: Any = None, kind: type = float) -> Any:
    """One that a GGUF key can hold."""
    if not node:
        return default
    if type(node.value) not in (int, float) or not 0 <= node.value < (1 << 32 if kind is int else 1e38):
        raise node.wrong(f"a number from 0 to {'4294967295' if kind is int else '1e38'}")
    return kind(node.value)


def _yarn_attention_factor(factor: float, mscale: float = 1) -> float:
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


class _Reader:
    def __init__(self, config: Node, model_type: str) -> None:
        self._config, self._type = config, model_type
        self._is_known = model_type in CONFIG_DEFAULTS
        self._defaults = CONFIG_DEFAULTS.get(model_type) or {key: None for key in _PLAIN if key in config}
        self.values: dict[str, Any] = {}
        self.evidence: dict[str, Evidence] = {}
        self.contradiction = ""

    @property
    def has_rope(self) -> bool:
        if self._is_known:
            return "rope_theta" in self._defaults
        return bool(self._config["rope_theta"] or self._config["rope_parameters"]["rope_theta"])

    def _record(self, name: str, value: object, node: Node, said: str = "") -> None:
        usual = f"is {excerpt(spelled(value))}" if node else f"is not set, which means {spelled(value)}"
        self.values[name], self.evidence[name] = value, Evidence(node.file, node.place.lstrip("."), said or usual)

    def _setting(self, key: str, kind: type = float) -> Any:
        node, default = self._config[key], self._defaults.get(key)
        return node.get(kind, default) if kind in (str, bool) else _number(node, default, kind)

    def read_plain_keys(self) -> None:
        config = self._config
        for key, (name, kind) in _PLAIN.items():
            if key in self._defaults:
                is_off = name in _OFF_IF_NULL and key in config and not config[key].value
                self._record(name, None if is_off else self._setting(key, kind), config[key], "is off" * is_off)
        if self.values.get(names.SLIDING_WINDOW) and not self._has_sliding_layers():
            self._record(names.SLIDING_WINDOW, None, config["sliding_window"], "applies to no layer")
        if "pad_token_id" in self._defaults and (config["pad_token_id"] or "pad_token_id" not in config):
            context = self.values[names.CONTEXT] - self._setting("pad_token_id", int) - 1
            self._record(names.CONTEXT, context, config["max_position_embeddings"], f"leaves room for {context} tokens")

    def _has_sliding_layers(self) -> bool:
        config = self._config
        if "use_sliding_window" in self._defaults and not self._setting("use_sliding_window", bool):
            return False
        if config["layer_types"]:
            return "sliding_attention" in config["layer_types"].require(list)
        return bool(config["sliding_window_pattern"].value != 1)

    @property
    def _parameters(self) -> Node:
        """transformers 5's, for the layers that attend to everything."""
        parameters = self._config["rope_parameters"]
        return parameters["full_attention"] or parameters

    def _spellings(self) -> Iterator[tuple[str, Node]]:
        """Each key of transformers 4, with what takes its place in transformers 5."""
        yield "rope_theta", self._parameters["rope_theta"]
        if _LOCAL_BASE in self._defaults:
            yield _LOCAL_BASE, self._config["rope_parameters"]["sliding_attention"]["rope_theta"]
        if _PARTIAL in self._defaults or not self._is_known:
            yield _PARTIAL, self._parameters[_PARTIAL]

    def older_spellings(self) -> Iterator[ConfigValue]:
        if self._type not in DEFAULT_ROPE_BASES:
            return
        config, defaults = self._config, {"rope_theta": DEFAULT_ROPE_BASES[self._type], **self._defaults}
        missing = {
            key: newer.value
            for key, newer in self._spellings()
            if newer and not config[key] and not is_same(_number(newer), defaults.get(key))
        }
        if not config["rope_scaling"].value and (kind := self._rope_type(self._parameters)) != "default":
            settings = self._parameters.get(dict, {}).items()
            scaling = {key: value for key, value in settings if key not in ("rope_theta", _PARTIAL)}
            # transformers 5 then reads `rope_scaling` in place of `rope_parameters`, so it needs the other keys too.
            missing |= {key: newer.value for key, newer in self._spellings() if newer and not config[key]}
            missing["rope_scaling"] = self._older_scaling(scaling, kind)
        for key, content in missing.items():
            place = config[key].place.lstrip(".")
            shown = f"{excerpt(config.file)}: {place} = {excerpt(spelled(content), 120)}"
            yield ConfigValue(place, shown, config.file, tuple(place.split(".")), content)

    def _older_scaling(self, scaling: dict[str, Any], kind: str) -> dict[str, Any]:
        """In transformers 4, a model with `original_max_position_embeddings` of its own takes just these three keys."""
        if kind == "longrope" and "original_max_position_embeddings" in self._defaults:
            return {"type": kind} | {key: scaling.get(key) for key in ("short_factor", "long_factor")}
        return scaling

    def _rope_type(self, parameters: Node) -> str:
        kind = (parameters["rope_type"] or parameters["type"]).get(str, "default")
        return ROPE_TYPE_ALIASES.get(self._type, {}).get(kind, kind)

    def read_rope(self) -> None:
        config, stated = self._config, {}
        for key, newer in self._spellings():
            older = config["rope_scaling"][key] or config[key]
            if newer and older and not is_same(_number(newer), _number(older)):
                places = " and ".join(f"{node.place.lstrip('.')} is {spelled(node.value)}" for node in (older, newer))
                self.contradiction = f"in {config.file}, {places}"
                raise SourceError(f"{self.contradiction}, so transformers 4 and 5 run different models")
            stated[key] = newer or older
        for key, name in ("rope_theta", names.ROPE_BASE), (_LOCAL_BASE, names.LOCAL_ROPE_BASE):
            if key in stated:
                if stated[key].value == 0:
                    raise stated[key].wrong("a number above 0")
                self._record(name, _number(stated[key], self._defaults.get(key)), stated[key])
        if self._is_known and (head_size := self._head_size()):
            node = stated.get(_PARTIAL)
            share = 1 if node is None else _number(node, self._defaults[_PARTIAL])
            count = int(head_size * min(share, 1))
            said = f"makes RoPE rotate {count} of a head's {head_size} dimensions"
            self._record(names.ROPE_DIMENSIONS, count, node or config["head_dim"] or config["hidden_size"], said)
        self._read_scaling(config["rope_scaling"] if config["rope_scaling"].value else self._parameters)

    def _head_size(self) -> int | None:
        if size := self._setting("qk_rope_head_dim" if "qk_rope_head_dim" in self._defaults else "head_dim", int):
            return int(size)
        width, heads = self._setting("hidden_size", int), self._setting("num_attention_heads", int)
        return int(width // heads) if width and heads else None

    def _read_scaling(self, node: Node) -> None:
        kind, factor = self._rope_type(node), _number(node["factor"])
        scaling = RopeScaling()
        if kind in ("linear", "yarn") and "factor" not in node:
            raise node["factor"].wrong("a number")
        if kind == "linear" and factor not in (None, 0, 1):
            scaling = RopeScaling(kind, factor)
        elif kind in ("yarn", "longrope"):
            key, context = "original_max_position_embeddings", self.values.get(names.CONTEXT) or 1
            original = max(2, self._setting(key, int) or _number(node[key], context, int))
            read = self._yarn if kind == "yarn" else _longrope
            scaling = read(node, factor or context / original, original)
        elif kind not in (*_UNSCALED, "linear", "llama3"):
            raise SourceError(f'endmark does not know the rope_type "{excerpt(kind)}" in {node.file}')
        node, table = node or self._config["rope_scaling"], kind if kind in ("llama3", "longrope") else None
        said = "asks for no linear or YaRN scaling" if scaling == RopeScaling() else f"means {scaling}"
        self._record(names.ROPE_SCALING, scaling, node, said)
        self._record(names.ROPE_FACTORS, table, node, f"has the type {excerpt(kind)}" if node else "")

    def _yarn(self, node: Node, factor: float, original: int) -> RopeScaling:
        if factor == 1:
            return RopeScaling()
        mscale, all_dim = _number(node["mscale"], 0), _number(node["mscale_all_dim"], 0)
        if self._type in WITH_MSCALE_ALL_DIM:
            return RopeScaling("yarn", factor, original, mscale_all_dim=all_dim)
        usual = _yarn_attention_factor(factor)
        by_mscale = _yarn_attention_factor(factor, mscale) / _yarn_attention_factor(factor, all_dim)
        attention = _number(node["attention_factor"], by_mscale if mscale and all_dim else usual)
        return RopeScaling("yarn", factor, original, attention / usual)


def _longrope(node: Node, factor: float, original: int) -> RopeScaling:
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return RopeScaling(original_context=original, attention_factor=_number(node["attention_factor"], usual))
