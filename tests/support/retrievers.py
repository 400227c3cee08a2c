"""Headers of embedders and rerankers, after the real families."""

from support.headers import Model, chatml

QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
HEAD = {"token_embd.weight": (8, 4), "cls.weight": (4, 4), "cls.output.weight": (1, 4)}


def qwen3_embedding(**changes):
    settings = {"name": "Qwen3 Embedding 0.6b", "eos": "<|endoftext|>", "pooling": 3, "template": chatml()} | changes
    return Model(*QWEN_TOKENS, arch="qwen3", **{key: value for key, value in settings.items() if value is not None})


def qwen3_reranker(**changes):
    settings = {"name": "Qwen3-Reranker-0.6B", "pooling": 4, "rerank": "{query}|{document}"}
    return qwen3_embedding(**settings | {"eos": "<|im_end|>", "tensors": ["cls.output.weight"]} | changes)


def bert(**settings):
    return Model(tokenizer="bert", arch="bert", **settings)


def xlm_r(**settings):
    return Model(tokenizer="t5", arch="bert", **{"bos": 0, "eos": 2, "sep": 2, "unk": 3} | settings)
