"""Repairs the tokenizer that transformers builds from a GGUF with a byte-level BPE vocabulary.

transformers leaves out some special tokens, gives new ids to those that GGUF keys name (such as BOS and EOS), and
knows only a few values of `tokenizer.ggml.pre`.
"""

import json
from pathlib import Path
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.checks.tokenizer.needed import lacks_pre
from endmark.contract.pre_tokenization import pre_tokenizer_document
from endmark.contract.tokenizer import BYTE_LEVEL, Tokenizer
from endmark.engines.registry import DEFAULT
from endmark.models.hf_classes import GENERIC_TOKENIZER


def repair_tokenizer(folder: Path, resolved: ResolvedModel) -> None:
    applied, needed = resolved.view(DEFAULT).applied.tokenizer, resolved.needed.tokenizer or Tokenizer()
    if applied is None or applied.kind != BYTE_LEVEL:
        return
    vocabulary = resolved.vocabulary
    document, settings = (_read(folder / f"{stem}.json") for stem in ("tokenizer", "tokenizer_config"))
    document["model"]["vocab"] = {vocabulary.text(token): token for token in range(len(vocabulary))}
    document["added_tokens"] = [
        {
            "id": token,
            "content": vocabulary.text(token),
            "special": vocabulary.is_control(token) or token in applied.control_tokens,
        }
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token in sorted({*vocabulary.matched_whole.values(), *applied.control_tokens})
    ]
    if (
        pre_tokenizer := (needed if lacks_pre(resolved.metadata) else applied).pre_tokenizer
    ) and pre_tokenizer.patterns:
        document["pre_tokenizer"] = pre_tokenizer_document(pre_tokenizer.patterns)
        document["model"]["ignore_merges"] = bool(applied.ignores_merges)
    # A model-specific tokenizer class would bring its own pre-tokenizer, and added_tokens_decoder the wrong ids.
    settings |= {"tokenizer_class": GENERIC_TOKENIZER}
    settings.pop("added_tokens_decoder", None)
    for stem, content in ("tokenizer", document), ("tokenizer_config", settings):
        (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
