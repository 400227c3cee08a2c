"""Seeded random models, each a healthy one with a few faults, and sources for them."""

import random

from gguf import GGUFValueType as T

from support.headers import NORMAL, USER_DEFINED, Model, chatml
from support.retrievers import HEAD, QWEN_TOKENS
from support.templates import GEMMA, HARMONY, INSTRUCT, OPENERS, REFUSES_LATE_SYSTEM

_FIM = ("<|fim-pre|>", "<|fim-suf|>", "<|fim-mid|>")
_LABELS = "qwen3.classifier.output_labels"
# Each has its special tokens, its GGUF's settings and its source's.
_HEALTHY = (
    (QWEN_TOKENS, {"eos": "<|im_end|>", "template": chatml()}, {"eos_token": "<|im_end|>"}),
    (
        (*QWEN_TOKENS, *_FIM),
        {"eos": "<|im_end|>", "template": REFUSES_LATE_SYSTEM, "arch": "qwen3"},
        {"eos_token": "<|im_end|>"},
    ),
    (
        (*QWEN_TOKENS[:2], "<|fertig|>"),
        {"eos": "<|fertig|>", "template": chatml("<|fertig|>")},
        {"eos_token": "<|endoftext|>"},
    ),
    (
        ("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
        {"eos": "<|return|>", "template": HARMONY},
        {"eos_token": "<|return|>"},
    ),
    (
        ("<|endoftext|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        {"eos": "<|endoftext|>", "template": OPENERS},
        {"eos_token": "<|endoftext|>"},
    ),
    (
        ("[INST]", "[/INST]"),
        {"tokenizer": "llama", "bos": 1, "eos": 2, "template": INSTRUCT},
        {"bos_token": "<s>", "eos_token": "</s>", "single": "<s> $A"},
    ),
    (
        ("<start_of_turn>", "<end_of_turn>"),
        {"tokenizer": "llama", "arch": "gemma3", "bos": 1, "eos": "<end_of_turn>", "template": GEMMA},
        {"bos_token": "<s>", "eos_token": "</s>", "single": "<s> $A"},
    ),
    (("<|endoftext|>", ("</s>", USER_DEFINED)), {"eos": "<|endoftext|>"}, {"eos_token": "<|endoftext|>"}),
    (
        QWEN_TOKENS,
        {"arch": "qwen3", "name": "Qwen3 Embedding", "eos": "<|endoftext|>", "add_eos": True, "pooling": 3},
        {"single": "$A <|endoftext|>", "pooling": "lasttoken"},
    ),
    (
        QWEN_TOKENS,
        {
            "arch": "qwen3",
            "name": "Qwen3-Reranker",
            "eos": "<|im_end|>",
            "pooling": 4,
            "rerank": "{query}|{document}",
            "tensors": ["cls.output.weight"],
            "raw": {_LABELS: (["yes", "no"], T.ARRAY, T.STRING)},
        },
        {},
    ),
    (
        (),
        {"tokenizer": "bert", "arch": "bert", "pooling": 1, "tensors": ["a"]},
        {"single": "[CLS] $A [SEP]", "pooling": "mean"},
    ),
    (
        (),
        {"tokenizer": "bert", "arch": "bert", "pooling": 4, "tensors": HEAD},
        {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]:1"},
    ),
    (
        (),
        {"tokenizer": "t5", "arch": "bert", "bos": 0, "eos": 2, "sep": 2, "unk": 3, "add_bos": True, "pooling": 2},
        {"single": "<s> $A </s>", "pooling": "cls"},
    ),
)


def random_model(seed):
    """A model, and the keyword arguments for `write_source`, or None if it has no source."""
    rng = random.Random(seed)
    specials, settings, source = rng.choice(_HEALTHY)
    healthy, settings = Model(*specials, **settings), dict(settings)
    special = [token for token, kind in enumerate(healthy.types) if kind == 3]
    for _ in range(rng.randint(0, 3)):
        settings |= _fault(rng, special, settings)
    model = Model(*specials, **{key: value for key, value in settings.items() if value is not None})
    if rng.random() < 0.1:
        model.types[rng.choice(special)] = rng.choice([NORMAL, USER_DEFINED])
    if rng.random() < 0.4:
        return model, None
    source = {"model": healthy, "chat_template": healthy.values.get("tokenizer.chat_template", [None])[0], **source}
    if rng.random() < 0.4:
        source["files"] = {"generation_config.json": {"eos_token_id": rng.sample([*special, 11], 2)}}
    if rng.random() < 0.2:
        source |= rng.choice([{"single": None, "pair": None}, {"chat_template": chatml()}, {"dense": 1}])
    return model, source


def _fault(rng, special, settings):
    raw = settings.get("raw", {})
    return rng.choice(
        [
            {rng.choice(["bos", "eos", "eot", "sep"]): rng.choice([None, 11, 9999, *special])},
            {rng.choice(["eos", "eot"]): rng.choice([None, *special])},
            {rng.choice(["add_bos", "add_eos", "add_sep"]): rng.choice([None, True, False])},
            {"pooling": rng.choice([None, 0, 1, 3, 4])},
            {rng.choice(["template", "rerank", "name"]): None},
            {"template": rng.choice([chatml(lead="{{ bos_token }}"), chatml("<|eot_id|>", "<|x|>"), "{% if"])},
            {"tensors": rng.choice([[], ["a"], ["cls.output.weight"]])},
            {"raw": raw | {f"tokenizer.ggml.{rng.choice(['add_bos_token', 'eos_token_id'])}": (1, T.INT32)}},
            {"raw": raw | {"tokenizer.ggml.suppress_tokens": ([rng.choice(special)], T.ARRAY, T.INT32)}},
        ]
    )
