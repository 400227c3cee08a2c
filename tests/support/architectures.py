"""A tiny model of each type in the table of hyperparameters, as llama.cpp's converter writes it.

Run as a script, it converts them all in one process, since importing the converter is most of a conversion.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from support.engines import CACHE
from support.headers import chatml
from support.real_models import llama_cpp_sources

CONTEXT = 256
EMBEDDER = "gemma3_text embedder"
_FOLDER = CACHE / "models" / "architectures-1"
# Each is far enough from llama.cpp's default to change the output of so small a model.
_COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": CONTEXT,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "rope_theta": 300.0,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
_ROUTED |= {"routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "scoring_func": "sigmoid"}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_LATENT |= {"rms_norm_eps": 1e-6}  # transformers has this in the latent norms, whatever the config says.
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [1.0 + n for n in range(12)]}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The model type is the part of the name before any blank.
CONFIGS = {
    "llama": {},
    "llama linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama llama3": {"rope_scaling": _LLAMA3},
    "mistral": {},
    "mixtral": {"num_local_experts": 4},
    "ministral3": {"head_dim": 32, "rope_scaling": _YARN | _MSCALE | {"llama_4_scaling_beta": 0.1}},
    "qwen2": {},
    "qwen2 yarn": {"rope_scaling": _YARN},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "gemma": {"head_dim": 32, "rope_theta": 10000.0},
    "gemma2": _GEMMA | {"rope_theta": 10000.0, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "rope_local_base_freq": 50.0, "final_logit_softcapping": 3.0},
    "gemma3_text linear": _GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    EMBEDDER: _GEMMA | {"num_hidden_layers": 6, "use_bidirectional_attention": True},
    "phi3": {"original_max_position_embeddings": CONTEXT},
    "phi3 longrope": {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE},
    "glm4": {"head_dim": 32},
    "glm4_moe": _ROUTED | {"head_dim": 32, "num_nextn_predict_layers": 0},
    "deepseek_v3": _ROUTED | _LATENT | {"rope_scaling": _YARN | _MSCALE, "num_nextn_predict_layers": 0},
}


def tiny(name):
    """Its GGUF and its source folder."""
    if not _FOLDER.exists():
        _FOLDER.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            command, tree = [sys.executable, "-m", __name__, Path(scratch, "all")], llama_cpp_sources()
            # The converter needs its own copy of the `gguf` package.
            path = os.pathsep.join(map(str, (tree / "gguf-py", tree, *sys.path)))
            result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
            assert result.returncode == 0, result.stderr[-3000:]
            Path(scratch, "all").rename(_FOLDER)
    return _FOLDER / f"{name}.gguf", _FOLDER / name


def _tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from endmark.proof.long_text import long_text

    trained, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator([long_text(500)], vocab_size=512, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=special[2], chat_template=chatml())


def _convert_all(root):
    import conversion
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    tree, tokenizer = llama_cpp_sources(), _tokenizer()
    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name, settings in CONFIGS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(name.split()[0], vocab_size=len(tokenizer), **_COMMON | settings)
        model = (AutoModel if name == EMBEDDER else AutoModelForCausalLM).from_config(config)
        with torch.no_grad():
            for weights in model.parameters():
                weights.normal_(float(weights.ndim == 1 and "gemma" not in name), 0.2)
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
        # Several architectures expect a SentencePiece model, and the vocabulary plays no part here.
        conversion.get_model_class(type(model).__name__).set_vocab = conversion.TextModel._set_vocab_gpt2
        sys.argv = ["convert", str(root / name), "--outfile", str(root / f"{name}.gguf"), "--outtype", "f32"]
        sys.argv += ["--model-name", "Tiny"]  # For a model that is named Phi-3, llama.cpp demands certain tokens.
        runpy.run_path(str(tree / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    _convert_all(Path(sys.argv[1]))
