"""A BERT with random weights that needs no download, and what it computes, in plain numpy."""

import math
import string

import gguf
import numpy as np

from support.headers import finish

WIDTH, HEADS, LAYERS, CONTEXT = 32, 4, 2, 1200
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"▁{c}" for c in string.ascii_lowercase), *string.ascii_lowercase]
_EPSILON = 1e-5


def random_weights():
    shapes = {"token_embd_norm": (WIDTH,)}
    for layer in range(LAYERS):
        block = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
        block |= {"ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
        block |= dict.fromkeys(("attn_output_norm", "layer_output_norm"), (WIDTH,))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    tables = {"token_embd": (len(TOKENS), WIDTH), "position_embd": (CONTEXT, WIDTH), "token_types": (2, WIDTH)}
    tensors = {f"{name}.weight": shape for name, shape in (shapes | tables).items()}
    tensors |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    random = np.random.default_rng(0)
    return {name: random.normal("norm.w" in name, 0.3, shape).astype(np.float32) for name, shape in tensors.items()}


def write_bert(path, weights=None, keys=None, arch="bert", tokenizer="bert", **options):
    """`keys` come after the architecture's name, and None leaves one out. So does None in `weights`."""
    writer = gguf.GGUFWriter(path, arch, **options)
    usual = {
        "block_count": LAYERS,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": 2 * WIDTH,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": _EPSILON,
        "attention.causal": False,
        "pooling_type": 1,
    }
    for key, value in (usual | (keys or {})).items():
        if value is not None:
            {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}[type(value)](
                f"{arch}.{key}", value
            )
    writer.add_tokenizer_model(tokenizer)
    writer.add_token_list(TOKENS)
    writer.add_token_types([3] * 4 + [1] * (len(TOKENS) - 4))
    writer.add_token_type_count(2)
    for add, token in (writer.add_unk_token_id, 1), (writer.add_bos_token_id, 2), (writer.add_sep_token_id, 3):
        add(token)
    for name, data in (random_weights() | (weights or {})).items():
        if data is not None:
            writer.add_tensor(name, data)
    finish(writer)
    return path


def token_vectors(weights, ids, second_segment=None):
    def linear(rows, name):
        return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(rows, name):
        scaled = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + _EPSILON)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    segments = [int(second_segment is not None and place >= second_segment) for place in range(len(ids))]
    rows = weights["token_embd.weight"][ids] + weights["position_embd.weight"][: len(ids)]
    rows = norm(rows.astype(float) + weights["token_types.weight"][segments], "token_embd_norm")
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        q, k, v = (linear(rows, f"{block}.attn_{part}").reshape(len(ids), HEADS, -1).swapaxes(0, 1) for part in "qkv")
        shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(WIDTH / HEADS))
        attended = (shares / shares.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(len(ids), WIDTH)
        rows = norm(rows + linear(attended, f"{block}.attn_output"), f"{block}.attn_output_norm")
        inner = linear(rows, f"{block}.ffn_up")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        rows = norm(rows + linear(inner, f"{block}.ffn_down"), f"{block}.layer_output_norm")
    return rows
