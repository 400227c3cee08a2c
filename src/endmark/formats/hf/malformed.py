"""Ways of saving a file that endmark can read, and that transformers and the engines built on it cannot."""

import json
import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from endmark.formats.gguf.metadata import NonKeyPatch
from endmark.formats.hf.files import Files, Node, read_bytes, read_text

BOM = "starts with a byte order mark (BOM)"
EMPTY = "is empty"
# transformers requires an integer for each of these.
_INTEGER_KEY = re.compile(
    r"\w+_token_id|(type_)?vocab_size|hidden_size|intermediate_size|head_dim|max_position_embeddings|top_k"
    r"|num_(hidden_layers|attention_heads|key_value_heads|beams)|max_(seq_length|length|new_tokens)"
)
# The program that wrote one of those as `2.0` did the same to the model's other counts.
_COUNT_KEY = re.compile(r"(num|n)_\w+|\w+_(id|size|dim|layers|heads|embeddings|tokens|length|window|experts|tp|k)")
_NUMBERS = re.compile(r'"(?P<key>\w+)"(?P<colon>\s*:\s*)(?P<value>\[[\d\s.,"-]*\]|-?\d+\.0+(?![\deE])|"-?\d+")')
_MISSPELLED_INTEGER = re.compile(r'(-?\d+)\.0+(?![\deE])|"(-?\d+)"')
_LENGTH_KEYS = ("model_max_length", "max_seq_length")


class Malformation(NamedTuple):
    file: str
    problem: str
    cleaned: bytes | None
    """The corrected file, if the correction is certain. If nothing is left of it, it is to be removed."""


@dataclass(frozen=True)
class CleanedFile(NonKeyPatch):
    """New content for the file that `key` names. Empty content removes the file."""

    content: bytes = field(default=b"", repr=False)


def find_malformations(files: Files, names: Iterable[str], configs: Iterable[Node]) -> tuple[Malformation, ...]:
    """`names` are all the files that a loader reads, and `configs` those of them that hold numbers."""
    found = [flaw for name in dict.fromkeys(names) for flaw in _in_text(files, name)]
    return (*found, *(flaw for config in configs if config for flaw in _in_numbers(files, config)))


def _in_text(files: Files, name: str) -> Iterator[Malformation]:
    if name.endswith(".jinja") and files.has(name) and not (read_text(files, name) or "").strip():
        yield Malformation(name, EMPTY, b"")
    elif read_bytes(files, name, len(BOM_UTF8)) == BOM_UTF8:
        yield Malformation(name, BOM, (read_bytes(files, name) or b"").removeprefix(BOM_UTF8))
    if name.endswith("merges.txt") and "\n\n" in (read_text(files, name) or ""):
        lines = (read_bytes(files, name) or b"").splitlines(keepends=True)
        yield Malformation(name, "has empty lines", b"".join(line for line in lines if line.strip(b"\r\n")))


def _in_numbers(files: Files, config: Node) -> Iterator[Malformation]:
    for holder in config.value, config["text_config"].value:
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if _is_misspelled(key, value):
                old = (read_bytes(files, config.file) or b"").decode()
                is_plain = _MISSPELLED_INTEGER.search(spelled := json.dumps(value))
                new = _NUMBERS.sub(_as_integers, old) if is_plain else old
                problem = f"has {spelled[:40]} for {key}, which must be an integer"
                yield Malformation(config.file, problem, None if new == old else new.encode())
                return


def _is_misspelled(key: str, value: object) -> bool:
    if key in _LENGTH_KEYS and isinstance(value, str):
        return True
    items = value if isinstance(value, list) else [value]
    return bool(_INTEGER_KEY.fullmatch(key)) and any(isinstance(item, float) and not math.isinf(item) for item in items)


def _as_integers(member: re.Match[str]) -> str:
    key, value = member["key"], member["value"]
    is_count = _INTEGER_KEY.fullmatch(key) or _COUNT_KEY.fullmatch(key)
    if not (key in _LENGTH_KEYS or (is_count and '"' not in value)):
        return member[0]
    return f'"{key}"{member["colon"]}' + _MISSPELLED_INTEGER.sub(lambda found: found[1] or found[2], value)
