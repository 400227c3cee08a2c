"""Runs a tokenizer.json, or only its first steps, on some texts: a job on standard input, JSON out.

It is a process of its own because their patterns are untrusted, and can loop or make the library panic.
"""

import json
import sys
from typing import Any

_MAX_CHARACTERS = 4096


def _loaded(part: str, step: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer

    document = {"version": "1.0", "model": {"type": "BPE", "vocab": {}, "merges": []}, part: step}
    return getattr(Tokenizer.from_str(json.dumps(document)), part)


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    normalizers = [_loaded("normalizer", step) for step in job["normalizers"]]
    pre_tokenizer = _loaded("pre_tokenizer", {"type": "Sequence", "pretokenizers": job["pre_tokenizers"]})

    def normalized(text: str) -> str:
        for normalizer in normalizers:
            text = normalizer.normalize_str(text)[:_MAX_CHARACTERS]
        return text

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)]

    return {text: [normalized(text), pieces(text), pieces(normalized(text))] for text in job["texts"]}


def _encodings(job: dict[str, Any]) -> list[list[list[int]]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(job["document"])
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encoded() -> list[list[int]]:
        return [tokenizer.encode(job["text"], add_special_tokens=adds).ids[:_MAX_CHARACTERS] for adds in (True, False)]

    encodings = [encoded()]
    if job["other_pre_tokenizer"]:
        tokenizer.pre_tokenizer = _loaded("pre_tokenizer", job["other_pre_tokenizer"])
        encodings.append(encoded())
    return encodings


if __name__ == "__main__":
    job = json.load(sys.stdin)
    sys.path[:0] = job["path"]
    print(json.dumps(_encodings(job) if "document" in job else _answer(job)))
