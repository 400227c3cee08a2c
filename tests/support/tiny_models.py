"""Small models with random weights and SmolLM2's tokenizer, for architectures that the hub here does not serve."""

import gguf
import numpy as np

from support.headers import finish, read_values
from support.real_models import SMOL, converted

WIDTH = 64
_BLOCKS = 6  # Gemma needs one that attends to everything, and that is every sixth.
_BLOCK = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
    **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH // 2,)),
}


def write_tiny(path, arch, name, pooling=None):
    writer = gguf.GGUFWriter(path, arch)
    writer.add_name(name)
    for key, (types, value) in read_values(converted(SMOL, "q8_0")).items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, value, *types)
    sizes = {"block_count": _BLOCKS, "context_length": 256, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": 2, "attention.head_count_kv": 2}).items():
        writer.add_uint32(f"{arch}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    if pooling:
        writer.add_uint32(f"{arch}.pooling_type", pooling)
    block = _BLOCK
    if arch == "gemma-embedding":
        writer.add_sliding_window(64)
        block = block | dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    shapes = {"token_embd": (49152, WIDTH), "output_norm": (WIDTH,)} | {
        f"blk.{n}.{k}": s for n in range(_BLOCKS) for k, s in block.items()
    }
    random = np.random.default_rng(0)
    for tensor, shape in shapes.items():
        writer.add_tensor(f"{tensor}.weight", random.normal(len(shape) == 1, 0.1, shape).astype(np.float32))
    finish(writer)
    return path
