"""Small models with random weights and a real tokenizer, for architectures that the hub here does not serve."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np

from endmark.formats.gguf.reader import read_header
from support.engines import CACHE
from support.headers import finish
from support.real_models import BERT_CASED, MINILM, ROBERTA, SMOL, cached, convert, converted, snapshot
from support.sources import write_json

WIDTH = 64
_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}
_BLOCKS = 6  # Gemma needs one that attends to everything, and that is every sixth.
_BLOCK = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,)),
    **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH // 2,)),
}


def _header(path):
    with path.open("rb") as stream:
        return read_header(stream, path.stat().st_size, path.name)


def quick_values(path):
    """By our own reader, as the `gguf` package takes many seconds over a real vocabulary."""
    values = {key: field.value for key, field in _header(path).fields.items()}
    return {
        key: ([value.type, value.item_type], list(value.data)) if value.item_type else ([value.type], value.data)
        for key, value in values.items()
    }


def quick_tensors(path):
    header, types = _header(path), (np.float32, np.float16)
    data = np.fromfile(path, np.uint8, offset=header.data_start)
    return {t.name: data[t.offset :][: t.size].view(types[t.type]).reshape(t.shape[::-1]) for t in header.tensors}


def write_tiny(path, arch, name, pooling=None, vocabulary=None):
    values = quick_values(vocabulary or converted(SMOL, "q8_0"))
    writer = gguf.GGUFWriter(path, arch)
    writer.add_name(name)
    for key, (types, value) in values.items():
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
    shapes = {"token_embd": (len(values["tokenizer.ggml.tokens"][1]), WIDTH), "output_norm": (WIDTH,)} | {
        f"blk.{n}.{k}": s for n in range(_BLOCKS) for k, s in block.items()
    }
    random = np.random.default_rng(0)
    for tensor, shape in shapes.items():
        writer.add_tensor(f"{tensor}.weight", random.normal(len(shape) == 1, 0.1, shape).astype(np.float32))
    finish(writer)
    return path


def write_tiny_nomic(path):
    """An embedder with MiniLM's uncased vocabulary."""
    values, writer = quick_values(converted(MINILM, "q8_0")), gguf.GGUFWriter(path, "nomic-bert")
    for key, (types, value) in values.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, value, *types)
    sizes = {"block_count": 1, "context_length": 256, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for key, size in (sizes | {"attention.head_count": 2, "pooling_type": 1}).items():
        writer.add_uint32(f"nomic-bert.{key}", size)
    writer.add_layer_norm_eps(1e-6)
    writer.add_causal_attention(False)
    norms = ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm")
    shapes = {f"{norm}.{part}": (WIDTH,) for norm in norms for part in ("weight", "bias")}
    shapes |= {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in ("attn_output", "ffn_up", "ffn_gate", "ffn_down")}
    shapes |= {"blk.0.attn_qkv.weight": (3 * WIDTH, WIDTH), "token_types.weight": (2, WIDTH)}
    random = np.random.default_rng(0)
    for name, shape in (shapes | {"token_embd.weight": (len(values["tokenizer.ggml.tokens"][1]), WIDTH)}).items():
        writer.add_tensor(name, random.normal(0, 0.3, shape).astype(np.float32))
    finish(writer)
    return path


def _saved_and_converted(name, model, tokenizer, pre=None):
    """A source with random weights, and the GGUF that llama.cpp's converter makes of it. Both are cached."""
    folder = CACHE / "models" / name

    def build(target):
        import torch
        from transformers import AutoTokenizer

        torch.manual_seed(0)
        made = model()
        with torch.no_grad():  # Norms start as ones, which would hide one that is left out.
            for weights in made.parameters():
                weights.normal_(float(weights.ndim == 1), 0.1)
        made.save_pretrained(folder)
        AutoTokenizer.from_pretrained(snapshot(tokenizer)).save_pretrained(folder)
        for pieces in snapshot(tokenizer).glob("sentencepiece*.model"):  # The converter reads XLM-R's tokens there.
            shutil.copyfile(pieces, folder / pieces.name)
        convert(folder, target, "--outtype", "f32", pre=pre)

    return cached(name, build), folder


def tiny_decoder():
    """A Granite, as its output table is its own and its logits are scaled."""

    def model():
        from transformers import GraniteConfig, GraniteForCausalLM

        tokens = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
        return GraniteForCausalLM(GraniteConfig(**_SIZES, **tokens, logits_scaling=0.25, attention_multiplier=0.2))

    return _saved_and_converted("tiny-granite", model, SMOL)


def tiny_modernbert():
    """A reranker that pools by its first token."""

    def model():
        from transformers import ModernBertConfig, ModernBertForSequenceClassification

        ids = {"bos_token_id": 0, "cls_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
        config = ModernBertConfig(**_SIZES, **ids, vocab_size=50265, num_labels=1, classifier_pooling="cls")
        config.layer_norm_eps = config.norm_eps  # As published models have it, and as the converter reads it.
        return ModernBertForSequenceClassification(config)

    return _saved_and_converted("tiny-modernbert", model, ROBERTA)


def tiny_roberta(repo):
    """A reranker with the tokenizer of RoBERTa or XLM-R, and a context of more than one batch."""

    def model():
        from transformers import AutoConfig, AutoModelForSequenceClassification

        sizes = _SIZES | {"max_position_embeddings": 1026}
        config = AutoConfig.from_pretrained(snapshot(repo), **sizes, num_labels=1)
        return AutoModelForSequenceClassification.from_config(config)

    return _saved_and_converted(f"tiny-{repo.partition('/')[2]}", model, repo)


def tiny_cased_bert():
    """An embedder that pools by the mean."""

    def model():
        from transformers import BertConfig, BertModel

        folder = CACHE / "models" / "tiny-cased-bert"
        kinds = {"Transformer": "", "Pooling": "1_Pooling"}
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(kinds.items())
        ]
        write_json(folder / "modules.json", modules)
        pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
        write_json(folder / "1_Pooling" / "config.json", pooling)
        return BertModel(BertConfig(**_SIZES, vocab_size=28996))

    return _saved_and_converted("tiny-cased-bert", model, BERT_CASED, pre="bert-bge")


def variant(source, folder, **changes):
    """A copy of a source folder with `changes` merged into its JSON files, each named by its stem."""
    shutil.copytree(source, folder, copy_function=lambda origin, target: Path(target).symlink_to(origin))
    for stem, fields in changes.items():
        path = folder / f"{stem}.json"
        document = json.loads(path.read_text(encoding="utf-8")) | fields
        path.unlink()
        write_json(path, document)
    return folder
