"""The hyperparameters with which llama.cpp runs a GGUF: those of its keys, and else its own defaults."""

from typing import Any

from endmark.contract import hyperparameters as names
from endmark.contract.hyperparameters import Hyperparameters, RopeScaling, differing, spelled
from endmark.contract.values import NOT_APPLICABLE, AspectValue, Known, Unknown
from endmark.engines.llama_cpp.builds import Build
from endmark.formats.gguf import hyperparameter_keys as keys
from endmark.formats.gguf.hyperparameter_keys import KEY_OF, stated
from endmark.formats.gguf.hyperparameter_limits import head_size
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.models.hyperparameters import ARCHITECTURES, Architecture
from endmark.text import excerpt

# Enough for `diff` to show where two files of an unknown architecture have different keys.
_ANY = Architecture((), dict.fromkeys(KEY_OF) | {names.ROPE_BASE: 1e4}, {}, mscale_unit=1)
_OFF_IF_ZERO = (names.SLIDING_WINDOW, names.FINAL_SOFTCAP)


def unknown_architecture(metadata: Metadata) -> str:
    return f'endmark has no table of them for the architecture "{excerpt(metadata.architecture)}"'


def applied_hyperparameters(model: LoadedModel, build: Build) -> AspectValue:
    metadata = model.metadata
    if not metadata.has_sizes:
        return NOT_APPLICABLE
    values = hyperparameters_of(metadata, build)
    if (architecture := ARCHITECTURES.get(metadata.architecture)) is None:
        return Unknown(unknown_architecture(metadata), assumed=Known(values))
    # Every conversion of such a model departs from its source in this way, so it is no fault of the file.
    needed = model.source.hyperparameters.values if model.source else {}
    if name := next(differing(needed, architecture.fixed), None):
        limit = f"the engine always takes {spelled(architecture.fixed[name])} for this architecture's {name}"
        reason = f"{limit}, where the source has {spelled(needed[name])} (the others were compared)"
        return Unknown(reason, assumed=Known(values))
    return Known(values)


def hyperparameters_of(metadata: Metadata, build: Build) -> Hyperparameters:
    architecture = ARCHITECTURES.get(metadata.architecture, _ANY)
    values = {name: _value(metadata, architecture, name) for name in architecture.defaults}
    if names.LOCAL_ROPE_BASE in values and not build.reads_local_rope_base:
        values[names.LOCAL_ROPE_BASE] = architecture.defaults[names.LOCAL_ROPE_BASE]
    if names.ROPE_BASE not in values:
        return values
    table = next((kind for tensor, kind in keys.ROPE_FACTOR_TENSORS.items() if tensor in metadata.tensors), None)
    values |= {names.ROPE_FACTORS: table} if metadata.tensors else {}
    count = stated(metadata, KEY_OF[names.ROPE_DIMENSIONS])
    return values | {
        names.ROPE_DIMENSIONS: head_size(metadata) if count is None else count,
        names.ROPE_SCALING: _scaling(metadata, architecture, has_long_factors=table == "longrope"),
    }


def _value(metadata: Metadata, architecture: Architecture, name: str) -> Any:
    value, default = stated(metadata, KEY_OF[name]), architecture.defaults[name]
    if name == names.EXPERTS_USED and value is None:
        return max(metadata.integers(metadata.key(KEY_OF[name])), default=default)  # It may be given for each layer.
    if value is None or (not value and name in (names.EXPERT_GATING, names.EXPERT_SCALE)):
        return default
    if name == names.EXPERT_GATING:
        return keys.GATING_FUNCTIONS.get(value, value)
    if not value and name in (*_OFF_IF_ZERO, *architecture.never_off):
        return "0, which does not turn it off" if name in architecture.never_off else None
    return value


def _scaling(metadata: Metadata, architecture: Architecture, has_long_factors: bool) -> RopeScaling:
    kind, factor = stated(metadata, keys.SCALING_TYPE) or "linear", stated(metadata, keys.SCALING_FACTOR)
    factor = (stated(metadata, keys.OLD_SCALING_FACTOR) if factor is None else factor) or 1.0
    if kind == "none" or (factor == 1 and kind in keys.SCALING_TYPES):
        kind, factor = "none", 1.0
    original = stated(metadata, keys.ORIGINAL_CONTEXT) or stated(metadata, KEY_OF[names.CONTEXT])
    attention, unit = stated(metadata, keys.ATTENTION_FACTOR), architecture.mscale_unit
    return RopeScaling(
        "linear" if kind == "longrope" else excerpt(kind),
        factor,
        original if kind == "yarn" or has_long_factors else None,
        1 if attention is None else attention,
        (stated(metadata, keys.LOG_MULTIPLIER) or 0) / unit if unit and kind == "yarn" else 0,
    )
