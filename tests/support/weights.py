"""A small Llama with weights, as a GGUF and as a source."""

import json
import struct

import gguf
import numpy as np
from gguf import GGUFValueType as T

import endmark
from support.headers import chatml, finish, healthy_chat
from support.sources import write_source

WIDTH, LAYERS = 256, 4
CONFIG = {"model_type": "llama", "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
CONFIG |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "eos_token_id": 261}
KEYS = {"embedding_length": WIDTH, "block_count": LAYERS, "attention.head_count": 4, "context_length": 4096}
KEYS |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500000.0}
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_down": "mlp.down_proj",
    "attn_q": "self_attn.q_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}


def typed(arch, keys):
    types = {bool: T.BOOL, int: T.UINT32, float: T.FLOAT32, str: T.STRING}
    return {f"{arch}.{key}": (value, types[type(value)]) for key, value in keys.items() if value is not None}


def random_weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {name: (WIDTH,) if "norm" in name else (WIDTH, WIDTH) for name in _NAMES}
    return {
        (layer, name): random.normal(len(shape) == 1, 0.02, shape).astype(np.float32)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }


def with_lora(weights, share=0.01, targets=("attn_q", "attn_v")):
    """`share` is the size of the update, against that of the weights."""
    random = np.random.default_rng(1)
    update = (random.normal(size=(WIDTH, 4)) @ random.normal(size=(4, WIDTH)) * 0.02 * share / 2).astype(np.float32)
    return {place: each + update if place[1] in targets else each for place, each in weights.items()}


def write_gguf(
    path, weights, quantization="F32", keys=None, arch="llama", general=None, template=None, has_template=True
):
    model, writer = healthy_chat(), gguf.GGUFWriter(path, arch)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(model.tokens)
    writer.add_token_types(model.types)
    writer.add_token_merges(["y e"])
    if not has_template:
        del model.values["tokenizer.chat_template"]
    values = model.values | typed(arch, KEYS | (keys or {})) | typed("general", general or {})
    for key, value in (values | typed("tokenizer", {"chat_template": template})).items():
        writer.add_key_value(key, *value)
    for (layer, name), each in weights.items():
        kind = gguf.GGMLQuantizationType["F32" if each.ndim == 1 else quantization]
        writer.add_tensor(f"blk.{layer}.{name}.weight", gguf.quantize(each, kind), raw_dtype=kind)
    finish(writer)
    return path


def write_safetensors(path, tensors, dtype="F32"):
    index, data = {}, b""
    for name, each in tensors.items():
        encoded = gguf.quantize(each, gguf.GGMLQuantizationType[dtype]).tobytes()
        index[name] = {"dtype": dtype, "shape": each.shape, "data_offsets": [len(data), len(data) + len(encoded)]}
        data += encoded
    header = json.dumps(index).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def write_folder(folder, weights=None, dtype="F32", config=None, is_sharded=False, **parts):
    stated = {key: value for key, value in (CONFIG | (config or {})).items() if value is not ...}
    settings = {"eos_token": "<|im_end|>", "chat_template": chatml(), "files": {"config.json": stated}}
    write_source(folder, healthy_chat(), **settings | parts)
    shards = {}
    for (layer, name), each in (weights or {}).items():
        file = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors" if is_sharded else "model.safetensors"
        shards.setdefault(file, {})[f"model.layers.{layer}.{_NAMES[name]}.weight"] = each
    for file, tensors in shards.items():
        write_safetensors(folder / file, tensors, dtype)
    if is_sharded:
        index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def verdict(model, source):
    report = endmark.check(model, source=source)
    if any(each.check == "source-unproved" for each in report.skipped):
        return "unproved"
    return "relative" if "source-relative" in {each.rule for each in report.findings} else "own"
