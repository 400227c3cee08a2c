"""The hyperparameters of each architecture: what transformers reads from config.json, and llama.cpp from a GGUF.

tests/real/test_hyperparameters.py converts a tiny model of each type, and runs it in both.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from endmark.contract import hyperparameters as names
from endmark.contract.hyperparameters import Hyperparameters


def _decoder(context: int, epsilon: float = 1e-6, base: float = 1e4, **further: Any) -> dict[str, Any]:
    return {"max_position_embeddings": context, "rms_norm_eps": epsilon, "rope_theta": base, **further}


_OPTIONAL_WINDOW = {"sliding_window": 4096, "use_sliding_window": False}
_BERT = {"max_position_embeddings": 512, "layer_norm_eps": 1e-12}
_SIGMOID_EXPERTS = {"num_experts_per_tok": 8, "norm_topk_prob": True, "scoring_func": "sigmoid"}
_GEMMA = {"head_dim": 256, "sliding_window": 4096}

# By `model_type`: the keys of config.json that the model reads, with their defaults in transformers. Positions start
# after `pad_token_id` where that is listed.
CONFIG_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _decoder(2048),
    "mistral": _decoder(131072, sliding_window=4096),
    "mixtral": _decoder(131072, 1e-5, 1e6, sliding_window=None, num_experts_per_tok=2),
    "ministral3": _decoder(262144, 1e-5, head_dim=128, sliding_window=None),
    "qwen2": _decoder(32768, **_OPTIONAL_WINDOW),
    "qwen2_moe": _decoder(32768, **_OPTIONAL_WINDOW, num_experts_per_tok=4, norm_topk_prob=False),
    "qwen3": _decoder(32768, **_OPTIONAL_WINDOW, head_dim=128),
    "qwen3_moe": _decoder(32768, **_OPTIONAL_WINDOW, num_experts_per_tok=8, norm_topk_prob=False),
    "gemma": _decoder(8192, head_dim=256),
    "gemma2": _decoder(8192, **_GEMMA, attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
    "gemma3_text": _decoder(131072, base=1e6, **_GEMMA, rope_local_base_freq=1e4, final_logit_softcapping=None),
    "phi3": _decoder(4096, 1e-5, sliding_window=None, partial_rotary_factor=1.0, original_max_position_embeddings=4096),
    "glm4": _decoder(131072, 1.5625e-7, head_dim=128, partial_rotary_factor=0.5),
    "glm4_moe": _decoder(131072, 1e-5, partial_rotary_factor=0.5, routed_scaling_factor=1.0) | _SIGMOID_EXPERTS,
    "deepseek_v3": _decoder(4096, qk_rope_head_dim=64, routed_scaling_factor=2.5) | _SIGMOID_EXPERTS,
    **dict.fromkeys(("bert", "distilbert"), _BERT),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _BERT | {"pad_token_id": 1}),
}
# The type of a multimodal model's `text_config`, where that need not name one.
TEXT_MODEL_TYPES = {"gemma3": "gemma3_text"}
# `rope_type` has other meanings in these model types.
ROPE_TYPE_ALIASES = {"phi3": {"su": "longrope", "yarn": "longrope"}}
# Those for which the converter writes YaRN's `mscale_all_dim`.
WITH_MSCALE_ALL_DIM = ("ministral3", "deepseek_v3")
_NO_WINDOW: dict[str, Any] = {names.SLIDING_WINDOW: None}


class Architecture(NamedTuple):
    """What `load_hparams` and the architecture's `load_arch_hparams` read in llama.cpp."""

    model_types: tuple[str, ...]
    """Those that the converter writes as this architecture."""
    defaults: Hyperparameters
    """Each hyperparameter that it reads from a key, with the value that it takes without the key."""
    fixed: Hyperparameters = _NO_WINDOW
    """Those that no key changes."""
    mscale_unit: float = 0
    """What it reads in `yarn_log_multiplier` for an `mscale_all_dim` of 1, if it reads that key."""
    never_off: tuple[str, ...] = ()
    """Those that a value of 0 does not turn off."""
    rotates_whole_heads: bool = True


_ROPE = {names.CONTEXT: None, names.RMS_EPSILON: None, names.ROPE_BASE: 1e4}
_EXPERTS = _ROPE | {names.EXPERTS_USED: 0}
_ROUTED = _EXPERTS | {names.EXPERT_SCALE: 1.0, names.EXPERT_NORM: False}
_GEMMA2 = {names.SLIDING_WINDOW: 4096, names.ATTENTION_SOFTCAP: 50.0, names.FINAL_SOFTCAP: 30.0}
_GEMMA3 = _ROPE | {names.SLIDING_WINDOW: None, names.LOCAL_ROPE_BASE: 1e4}

# By `general.architecture`.
ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), _EXPERTS),
    "mistral3": Architecture(("ministral3", "mistral"), _ROPE, mscale_unit=1),
    "qwen2": Architecture(("qwen2",), _ROPE),
    "qwen2moe": Architecture(("qwen2_moe",), _EXPERTS, _NO_WINDOW | {names.EXPERT_NORM: False}),
    "qwen3": Architecture(("qwen3",), _ROPE),
    "qwen3moe": Architecture(("qwen3_moe",), _EXPERTS, _NO_WINDOW | {names.EXPERT_NORM: True}),
    "gemma": Architecture(("gemma",), _ROPE),
    "gemma2": Architecture(("gemma2",), _ROPE | _GEMMA2, {}, never_off=tuple(_GEMMA2)),
    "gemma3": Architecture(("gemma3_text",), _GEMMA3 | {names.FINAL_SOFTCAP: None}, {}),
    "gemma-embedding": Architecture(("gemma3_text",), _GEMMA3, {}, never_off=(names.SLIDING_WINDOW,)),
    "phi3": Architecture(("phi3",), _ROPE, rotates_whole_heads=False),
    "glm4": Architecture(("glm4",), _ROPE, rotates_whole_heads=False),
    "glm4moe": Architecture(("glm4_moe",), _ROUTED | {names.EXPERT_GATING: "sigmoid"}, rotates_whole_heads=False),
    "deepseek2": Architecture(
        ("deepseek_v3",), _ROUTED | {names.EXPERT_GATING: "softmax"}, mscale_unit=0.1, rotates_whole_heads=False
    ),
    "bert": Architecture(
        ("bert", "distilbert", "roberta", "xlm-roberta", "camembert"),
        {names.CONTEXT: None, names.LAYER_NORM_EPSILON: None},
    ),
}
