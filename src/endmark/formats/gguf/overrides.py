"""Turns `--set KEY=VALUE` into typed edits."""

import re
from collections.abc import Mapping

from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.hyperparameter_keys import KEY_OF, TYPES, parsed, set_hyperparameter
from endmark.formats.gguf.hyperparameter_limits import impossible_keys
from endmark.formats.gguf.key_patches import set_flag, set_pooling, set_text, set_token
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.text import excerpt

Overrides = Mapping[str, str | int | float | bool]

_ALIASES = {"sep": "seperator", "separator": "seperator", "pad": "padding", "unk": "unknown"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def _short(key: str) -> str:
    name = re.sub(r"(_token)?(_id)?$", "", key.removeprefix("tokenizer.ggml."), count=1)
    return _ALIASES.get(name, name)


_KEYS = {_short(key): key for key in (*keys.ID_KEYS, *keys.FLAGS)}


def parse_overrides(overrides: Overrides, metadata: Metadata) -> tuple[Patch, ...]:
    patches: dict[str, Patch] = {}
    for name, value in overrides.items():
        patch = _parse(name, str(value), metadata)
        if patches.setdefault(patch.key, patch) != patch:
            raise UsageError(f"--set gives {patch.key} two different values")
    for name, cause in impossible_keys(metadata.edited(patches.values())):
        if metadata.key(KEY_OF[name]) in patches:
            raise UsageError(f"--set would keep the model from running: {cause}")
    return tuple(patches.values())


def _parse(name: str, value: str, metadata: Metadata) -> Patch:
    if name in ("pooling", "pooling_type", metadata.pooling_key):
        numbered = {str(number): mode for number, mode in enumerate(keys.POOLING_NAMES)}
        mode = {**numbered, "lasttoken": "last"}.get(value, value.lower())
        if mode not in keys.POOLING_NAMES:
            raise UsageError(f"--set {name} takes one of {', '.join(keys.POOLING_NAMES)}, not {excerpt(value)}")
        return set_pooling(metadata, mode)
    if name in ("pre", keys.PRE_TOKENIZER):
        return set_text(keys.PRE_TOKENIZER, value)
    if (key := name.removeprefix(metadata.key(""))) in TYPES:
        if (number := parsed(key, value)) is None:
            raise UsageError(f"--set {excerpt(name)}: {excerpt(value)} is no value for this {TYPES[key].name} key")
        return set_hyperparameter(metadata, key, number)
    key = _KEYS.get(_short(name), "")
    if not key:
        known = ", ".join([*_KEYS, "pooling", "pre"]).replace("seperator", "sep")
        takes = f"{known}, a hyperparameter such as rope.freq_base, or their full keys"
        raise UsageError(f"--set cannot change {excerpt(name)}; it takes {takes}")
    if key not in keys.FLAGS:
        return set_token(metadata, key, _token(name, value, metadata))
    if value.lower() not in _TRUTH:
        raise UsageError(f"--set {name} takes true or false, not {excerpt(value)}")
    return set_flag(key, _TRUTH[value.lower()])


def _token(name: str, value: str, metadata: Metadata) -> int:
    vocabulary = metadata.vocabulary
    if re.fullmatch(r"-?[0-9]{1,30}", value):
        if int(value) not in vocabulary:
            raise UsageError(f"--set {name}: id {value} is outside the vocabulary (0 to {len(vocabulary) - 1})")
        return int(value)
    token = vocabulary.find(value)
    if token is None:
        raise UsageError(f'--set {name}: the vocabulary has no token "{excerpt(value)}"')
    return token
