"""Spoils each tokenizer key of real headers in turn, and holds `check` and `fix` to what real llama.cpp does.

In tests/, `python -m support.sweep [BUILD]` prints the counts.
"""

import sys
import tempfile
from array import array
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
from tokenizers import Tokenizer

import endmark
from endmark.contract.pre_tokenization import EVERYDAY_TEXTS
from endmark.formats.gguf.values import Value, ValueType, boolean, string, uint32
from endmark.formats.hf.source import read_source
from support.headers import CONTROL, NORMAL, finish
from support.real_models import FLAN, MINILM, SMOL, cached, converted, tokenizer_of
from support.spoiling import PREFIX, Original, strings
from support.tokenizing import EMBEDDED, engine_name, tokenize_files
from support.vocabularies import vocabulary, write_source_of

MODELS = ("BPE", "SentencePiece", "Unigram", "WordPiece")
TEXTS = (*map(str.strip, EVERYDAY_TEXTS), "x  1 Café ﬁn 🦙 the and", "antidisestablishmentarianism, ectotherm")
_WIDTH = 8
# Keys that a healthy file may lack, each with a value that departs from the default.
_ABSENT_KEYS = {
    "add_bos_token": boolean(True),
    "add_eos_token": boolean(True),
    "add_space_prefix": boolean(False),
    "normalizer.strip_accents": boolean(False),
}


def shrunk(repo):
    """The real tokenizer keys over one narrow block of weights, so that llama.cpp counts rows and a copy is quick."""

    def build(target):
        reader = gguf.GGUFReader(converted(repo, "q8_0"))
        arch = reader.fields["general.architecture"].contents()
        sizes = {"block_count": 1, "attention.head_count": 1, "attention.head_count_kv": 1}
        narrowed = ("embedding_length", "feed_forward_length", "dimension_count", "key_length", "value_length")
        widths = {reader.fields[f"{arch}.{key}"].contents() for key in narrowed[:2]}
        writer = gguf.GGUFWriter(target, arch)
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                value = _WIDTH if key.endswith(narrowed) else sizes.get(key.removeprefix(f"{arch}."), field.contents())
                writer.add_key_value(key, value, *field.types)
        for tensor in reader.tensors:
            if not tensor.name.startswith("blk.") or tensor.name.startswith("blk.0."):
                shape = [_WIDTH if size in widths or "blk." in tensor.name else size for size in tensor.shape]
                writer.add_tensor(tensor.name, np.zeros(shape[::-1], np.float32))
        finish(writer)

    return cached(f"{repo.partition('/')[2]}-shrunk", build)


def healthy(model, folder):
    """A GGUF and its source."""
    if model == "SentencePiece":
        return vocabulary("llama-spm"), write_source_of("llama-spm", folder / "source")
    repo = {"BPE": SMOL, "Unigram": FLAN, "WordPiece": MINILM}[model]
    return converted(repo) if repo == FLAN else shrunk(repo), tokenizer_of(repo)


def _other_type(value):
    if value.item_type is ValueType.STRING:
        return Value(ValueType.ARRAY, [0] * len(value.data), ValueType.INT32)
    if value.item_type is not None:
        wider = ValueType.FLOAT64 if value.item_type is ValueType.FLOAT32 else ValueType.UINT32
        return Value(ValueType.ARRAY, list(value.data), wider)
    return uint32(1) if value.type is ValueType.STRING else Value(ValueType.INT32, int(value.data))


def _other_values(name, value, original):
    data, size = value.data, len(original["tokens"].data)
    common = original["tokens"].data.items.index("Ġthe".encode() if "merges" in original else "▁the".encode())

    def changed(items, at=None):
        items = list(items)
        for place, item in (at or {}).items():
            items[place] = item
        return strings(items) if value.item_type is ValueType.STRING else Value(value.type, items, value.item_type)

    if name == "model":
        return {other: string(other) for other in ("gpt2", "llama", "bert", "t5", "new") if other != data}
    if name == "pre":
        others = ("default", "gpt-2", "llama-bpe", "starcoder", "new") if "merges" in original else ("qwen2",)
        return {other: string(other) for other in others}
    if name == "tokens":
        items = data.items
        return {
            "swapped": changed(items, {common: items[common + 1], common + 1: items[common]}),
            "misspelled": changed(items, {common: b"thhe"}),
            "cut short": changed(items[: size // 2]),
            "one more": changed([*items, b"<surplus>"]),
        }
    if name == "token_type":
        return {
            "all normal": changed([NORMAL] * size),
            "a word hidden": changed(data, {common: CONTROL}),
            "cut short": changed(data[:-1]),
        }
    if name in ("merges", "scores"):
        items = list(data)
        return {"cut short": changed(items[: len(items) // 2]), "reversed": changed(items[::-1])}
    if name == "precompiled_charsmap":
        return {"cut short": Value(value.type, array("B", data[:1000]), value.item_type)}
    if value.type is ValueType.BOOL:
        return {"flipped": boolean(not data)}
    return (
        {"a word": uint32(common), "past the end": uint32(size)}
        if name.endswith("_id")
        else {"one more": uint32(data + 1)}
    )


def spoilings(original):
    """A label, a key, and its new value or None."""
    for key, field in original.header.fields.items():
        if key.startswith(PREFIX):
            name = key.removeprefix(PREFIX)
            others = {"absent": None, "another type": _other_type(field.value)}
            for label, value in (others | _other_values(name, field.value, original)).items():
                yield f"{name}: {label}", name, value
    yield from ((f"{name}: added", name, value) for name, value in _ABSENT_KEYS.items() if name not in original)


@patch("endmark.formats.hf.source.read_source", cache(read_source))
def sweep(model, folder, build=EMBEDDED):
    """The counts, and a line for each broken promise."""
    path, source = healthy(model, folder)
    original, options = Original(path), {"source": source, "engines": [engine_name(build)]}
    reference = Tokenizer.from_file(str(source / "tokenizer.json"))
    reference.no_padding()
    markers = [token.content for token in reference.get_added_tokens_decoder().values()][:3]
    texts = [*TEXTS, "".join(markers)]

    def ask(paths):
        return tokenize_files(paths, texts, build, weights=bool(original.header.tensors), add_special=True)

    cases = {
        label: original.write(folder / f"{n}.gguf", **{name: value})
        for n, (label, name, value) in enumerate(spoilings(original))
    }
    right, *results = ask([path, *cases.values()])
    assert [result.ids for result in right] == [reference.encode(text).ids for text in texts]
    counts, failures, repaired = Counter(spoiled=len(cases)), [], {}
    for (label, spoiled), result in zip(cases.items(), results, strict=True):
        # `before` is what `check` says.
        repair = endmark.fix(spoiled, output=spoiled.with_suffix(".fixed.gguf"), **options)
        is_harmed = result != right
        counts.update(["refused" if result is None else "other ids or text" if is_harmed else "harmless"])
        counts.update({"caught": is_harmed and not repair.before.ok, "repaired": is_harmed and repair.after.ok})
        counts.update({"harmless but an error": not is_harmed and not repair.before.ok})
        if is_harmed and repair.before.ok:
            failures.append(f"{label}: check says ok")
        elif is_harmed and not repair.after.ok:
            failures.append(f"{label}: fix leaves {[finding.rule for finding in repair.after.findings]}")
        if repair.after.ok and repair.edits:
            repaired.setdefault(repair.output.read_bytes(), (label, repair.output))
    for (label, _), result in zip(repaired.values(), ask([file for _, file in repaired.values()]), strict=True):
        if result != right:
            failures.append(f"{label}: fix says ok, but llama.cpp {'differs' if result else 'refuses the file'}")
    return counts, failures


if __name__ == "__main__":
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            print(model, *sweep(model, Path(scratch), *sys.argv[1:]))
