"""Runs the normalizer and the pre-tokenizer of a tokenizer.json on sample texts.

Many different configs behave alike, so their output is compared, and not their JSON. A "step" is one member of a
Sequence.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from endmark.contract.pre_tokenization import Pieces
from endmark.errors import reason
from endmark.formats.hf.files import Node

MAX_STEPS = 12
MAX_STEP_CHARACTERS = 1 << 16
MAX_SECONDS = 5
MAX_SECONDS_TO_LOAD = 15


class StepOutput(NamedTuple):
    """What the normalizer and the pre-tokenizer make of one text."""

    normalized: str
    pieces: Pieces
    """The pre-tokenizer's output for the original text."""
    result: Pieces
    """The pre-tokenizer's output for the normalized text."""


class StepsCannotRun(Exception):
    """The steps cannot be run. The message continues a sentence that starts with "tokenizer.json"."""


def flattened(node: Node) -> list[Node]:
    steps = list(_leaves(node, depth=0))
    if len(steps) > MAX_STEPS:
        raise StepsCannotRun(f"has more than {MAX_STEPS} steps")
    return steps


def _leaves(node: Node, depth: int) -> Iterator[Node]:
    if node["type"].value == "Sequence" and depth < MAX_STEPS:
        for step in (node["normalizers"] or node["pretokenizers"] or node["decoders"]).items()[: MAX_STEPS + 1]:
            yield from _leaves(step, depth + 1)
    elif node:
        yield node


def run(normalizers: list[Any], pre_tokenizers: list[Any], texts: tuple[str, ...]) -> Mapping[str, StepOutput]:
    job = {"normalizers": normalizers, "pre_tokenizers": pre_tokenizers, "texts": texts}
    if len(encoded := json.dumps(job | {"path": list(filter(None, sys.path))})) > MAX_STEP_CHARACTERS:
        raise StepsCannotRun(f"has steps of more than {MAX_STEP_CHARACTERS:,} characters")
    return {
        text: StepOutput(new, tuple(pieces), tuple(both)) for text, (new, pieces, both) in _remembered(encoded).items()
    }


def encode(document: str, other_pre_tokenizer: object, text: str) -> list[tuple[list[int], list[int]]]:
    """The ids of `text` with and without special tokens: by a whole tokenizer.json, then with another pre-tokenizer."""
    job = {"document": document, "other_pre_tokenizer": other_pre_tokenizer, "text": text}
    encodings = _last_encodings(json.dumps(job | {"path": list(filter(None, sys.path))}))
    return [(with_special, plain) for with_special, plain in encodings]


@lru_cache(maxsize=1)
def _last_encodings(job: str) -> Any:
    """A repair asks again after each step. Only one job is kept, as it holds a whole tokenizer.json."""
    return _run(job, MAX_SECONDS_TO_LOAD)


@lru_cache(maxsize=16)
def _remembered(job: str) -> Any:
    return _run(job, MAX_SECONDS)


def _run(job: str, seconds: int) -> Any:
    import subprocess

    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("steps_worker.py"))]
    try:
        result = subprocess.run(command, input=job.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        raise StepsCannotRun(f"has steps that do not finish in {seconds} seconds") from error
    except OSError as error:
        raise StepsCannotRun(f"could not be run: {reason(error)}") from error
    if not result.stdout:  # The exit status is no guide: it reads 0 if the host program ignores SIGCHLD.
        raise StepsCannotRun("has a normalizer or pre-tokenizer that the tokenizers library cannot run")
    return json.loads(result.stdout)
