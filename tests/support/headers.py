"""Small GGUF files, written by the `gguf` package. llama.cpp loads their vocabularies."""

from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
from gguf import GGUFValueType as T

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6

# GPT-2's spelling of the 256 bytes, in its order: id 11 is the comma.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LEVEL = [chr(byte) for byte in _VISIBLE] + [chr(256 + n) for n in range(256 - len(_VISIBLE))]
WORDS = ["ye", "yes", "no"]
ORDINARY = {
    "gpt2": [(text, NORMAL) for text in BYTE_LEVEL + WORDS],
    "llama": [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)]
    + [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    + [("▁", NORMAL), ("a", NORMAL)],
    "t5": [("<s>", CONTROL), ("<pad>", CONTROL), ("</s>", CONTROL), ("<unk>", UNKNOWN), ("▁", NORMAL), ("a", NORMAL)],
    "bert": [("[PAD]", CONTROL)]
    + [(f"▁w{n}", NORMAL) for n in range(1, 100)]
    + [(text, CONTROL) for text in ("[UNK]", "[CLS]", "[SEP]", "[MASK]")]
    + [("▁a", NORMAL), ("ing", NORMAL)],
    "rwkv": [("<s>", CONTROL)] + [(f"\\x{byte:02x}", NORMAL) for byte in range(256)] + [("\\n\\n", NORMAL)],
}
ORDINARY["gemma4"] = [(f"<0x{byte:02X}>", BYTE) for byte in range(256)] + [(c, NORMAL) for c in ("a", "y", "e", "ye")]

_ID_KEYS = {"sep": "seperator", "pad": "padding", "unk": "unknown"}
_SLOTS = ("bos", "eos", "eot", "eom", "sep", "pad", "unk", "mask", "fim_pad", "fim_rep", "fim_sep")


# With these, a template takes every shape of message, and writes tools and their calls.
CONTENT = "{{ m.content if m.content is string else (m.content or []) | map(attribute='text') | join }}"
_TOOLS = "{{ tools | tojson if tools and loop.first else '' }}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}{% endfor %}"
)


def chatml(end="<|im_end|>", start="<|im_start|>", lead="", body=_TOOLS + CONTENT + _CALLS):
    return (
        lead + "{% for m in messages %}" + start + "{{ m.role }}\n" + body + end + "\n{% endfor %}"
        "{% if add_generation_prompt %}" + start + "assistant\n{% endif %}"
    )


class Model:
    """A header under construction. Keyword arguments are short key names; ids may be given as token text."""

    def __init__(self, *specials, tokenizer="gpt2", arch="llama", tensors=(), raw=None, **short):
        entries = ORDINARY[tokenizer] + [(item, CONTROL) if isinstance(item, str) else item for item in specials]
        self.tokens = [text for text, _ in entries]
        self.types = [kind for _, kind in entries]
        self.tokenizer, self.arch = tokenizer, arch
        self.tensors = tensors if isinstance(tensors, dict) else dict.fromkeys(tensors, (2, 4))
        short = {"pre": "gpt-2"} | short if tokenizer == "gpt2" else short
        short = {name: value for name, value in short.items() if value is not None or name != "pre"}
        self.values = dict(self._entry(name, value) for name, value in short.items()) | (raw or {})

    def __getitem__(self, text):
        return self.tokens.index(text)

    def ids(self, *texts):
        return tuple(self[text] for text in texts)

    def _entry(self, name, value):
        if name in _SLOTS:
            key = f"tokenizer.ggml.{_ID_KEYS.get(name, name)}_token_id"
            return key, (self[value] if isinstance(value, str) else value, T.UINT32)
        if name.startswith("add_"):
            return f"tokenizer.ggml.{name}_token", (value, T.BOOL)
        if name == "pooling":
            return f"{self.arch}.pooling_type", (value, T.UINT32)
        key = {
            "name": "general.name",
            "basename": "general.basename",
            "pre": "tokenizer.ggml.pre",
            "template": "tokenizer.chat_template",
            "rerank": "tokenizer.chat_template.rerank",
        }[name]
        return key, (value, T.STRING)

    def write(self, path, **writer_options):
        writer = gguf.GGUFWriter(path, self.arch, **writer_options)
        writer.add_tokenizer_model(self.tokenizer)
        writer.add_token_list(self.tokens)
        if "tokenizer.ggml.token_type" not in self.values:
            writer.add_token_types(self.types)
        if self.tokenizer in ("gpt2", "gemma4") and "tokenizer.ggml.merges" not in self.values:
            writer.add_token_merges(["y e"])
        for key, typed in self.values.items():
            writer.add_key_value(key, *typed)
        for number, (name, shape) in enumerate(self.tensors.items()):
            writer.add_tensor(name, np.random.default_rng(number).random(shape, dtype=np.float32))
        finish(writer)
        return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def never_stops(**changes):
    """A chat model whose turns end on a token that no engine knows."""
    settings = {"eos": "<|endoftext|>", "template": chatml("<|fertig|>"), "tensors": ["a", "b"]} | changes
    return Model("<|endoftext|>", "<|im_start|>", "<|fertig|>", **settings)


def healthy_chat(*specials, **changes):
    settings = {"eos": "<|im_end|>", "template": chatml()} | changes
    return Model("<|endoftext|>", "<|im_start|>", "<|im_end|>", *specials, **settings)


def _reader(path):
    """The `gguf` package takes long over each token, and twice as long through a map, so a small file is read once."""
    path = Path(path)
    return _reader_of(path.read_bytes()) if path.stat().st_size < 1 << 20 else gguf.GGUFReader(path)


@lru_cache(maxsize=16)
def _reader_of(data):
    with patch("numpy.memmap", return_value=np.frombuffer(data, np.uint8)):
        return gguf.GGUFReader("")


def read_values(path):
    """Every key's types and value, as the `gguf` package reads them."""
    fields = _reader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def read_tensors(path):
    return {tensor.name: tensor.data.tobytes() for tensor in _reader(path).tensors}


def changed_keys(before, after):
    old, new = read_values(before), read_values(after)
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    return {key.removeprefix("tokenizer.ggml."): new[key][1] if key in new else None for key in changed}


def write_split(model, path):
    """One tensor in each part."""
    model.write(path, split_max_tensors=1)
    return sorted(path.parent.glob(f"{path.stem}-*-of-*.gguf"))


def write_other(path, arch, **strings):
    """A GGUF that is no language model."""
    writer = gguf.GGUFWriter(path, arch)
    for key, value in strings.items():
        writer.add_string(f"general.{key}", value)
    finish(writer)
    return path
