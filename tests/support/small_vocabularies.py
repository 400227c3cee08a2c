"""Vocabularies so small that llama.cpp's default ids lie past their end."""

from support.headers import CONTROL, NORMAL, Model
from support.retrievers import bert


def tiny(model, tokens, special_type):
    model.tokens = tokens.split()
    model.types = [special_type if token[-1] in ">]" else NORMAL for token in model.tokens]
    return model


_WORDPIECE, _BPE = "[PAD] [CLS] [SEP] [UNK] [MASK] ▁a", "a y e ye <|endoftext|>"
_ALL = {"bos": 1, "seperator": 2, "unknown": 3, "mask": 4}
# Each with the ids that its repair must write.
TINY_VOCABULARIES = [
    (tiny(bert(pooling=1), _WORDPIECE, CONTROL), _ALL),
    (tiny(bert(pooling=1), _WORDPIECE, NORMAL), _ALL),
    (tiny(bert(pooling=1), _WORDPIECE.replace("[", "▁["), NORMAL), _ALL),
    (tiny(bert(pooling=1), _WORDPIECE.replace("[MASK]", ""), CONTROL), _ALL | {"mask": 3}),
    (tiny(Model(eos=4), _BPE + " <|pad|>", CONTROL), {"bos": 4}),
    (tiny(Model(eos=4, add_bos=True), _BPE, CONTROL), {"bos": 4}),
    (tiny(Model(), _BPE, CONTROL), {"bos": 4, "eos": 4}),
]
