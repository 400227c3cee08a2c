"""Well-known BPE vocabularies, recognised by their ordinary tokens, and the `pre` that each needs."""

from functools import lru_cache
from typing import NamedTuple

from endmark.contract.vocabulary import Vocabulary

# Special tokens lie before this id or after a row's end, so a fine-tune can add and rename them.
FIRST_ID = 1000


class KnownVocabulary(NamedTuple):
    name: str
    pre: str
    end: int
    fingerprint: str
    """Of the tokens from `FIRST_ID` up to `end`."""
    shipped_bare_as: str | None = None
    """The architecture under which llama.cpp itself ships it without a `pre`, which is then only a warning."""
    merges_reach_all: bool = False
    """Its source sets `ignore_merges`, which changes no id. To find that out each time would take seconds."""
    composes: bool = False
    """Its source normalizes to NFC, which llama.cpp's BPE does not."""


KNOWN_VOCABULARIES = (
    KnownVocabulary("Aquila", "gpt-2", 99_900, "4d3660caffe62a31", shipped_bare_as="llama"),
    KnownVocabulary("Command R", "command-r", 254_900, "18a76adb549813b2"),
    KnownVocabulary("DeepSeek Coder", "deepseek-coder", 31_900, "e56b96b09310933e"),
    KnownVocabulary("DeepSeek LLM", "deepseek-llm", 99_900, "e436e882fc88ba3e"),
    KnownVocabulary("DeepSeek V3", "deepseek-v3", 127_900, "d22776361e198ebf"),
    KnownVocabulary("Falcon", "falcon", 65_000, "7842d3ba2133d791"),
    KnownVocabulary("GPT-2", "gpt-2", 50_200, "371b703fc07cdd72"),
    KnownVocabulary("GPT-4o and gpt-oss", "gpt-4o", 199_900, "9c8d63f83e96d6e6", merges_reach_all=True),
    KnownVocabulary("GPT-NeoX", "mpt", 50_200, "ec9024141d919327", shipped_bare_as="gptneox"),
    KnownVocabulary("Llama 3", "llama-bpe", 127_900, "7a533b7d2415980d"),
    KnownVocabulary("Llama 4", "llama4", 199_900, "d697d0f247ba50a6", merges_reach_all=True),
    KnownVocabulary("Mistral's Tekken", "tekken", 131_000, "d5ba8a96b5fe59a2"),
    KnownVocabulary("Qwen 2", "qwen2", 151_600, "693cfda6dde1edc0", composes=True),
    KnownVocabulary("RoBERTa", "roberta-bpe", 50_200, "95f1f115dca454f5"),
    KnownVocabulary("SmolLM", "smollm", 49_100, "fd401ea5dbe0fda0"),
    KnownVocabulary("StarCoder", "refact", 49_100, "35d440a4db2093a6"),
    KnownVocabulary("StarCoder 2", "starcoder", 49_100, "494795949e791856"),
)


@lru_cache(maxsize=1)
def recognise(vocabulary: Vocabulary) -> KnownVocabulary | None:
    """The longest match. Relatives can share tokens and split differently, so this never overrules a known `pre`."""
    from hashlib import sha256

    found, digest, start = None, sha256(), FIRST_ID
    for end in sorted({known.end for known in KNOWN_VOCABULARIES if known.end <= len(vocabulary)}):
        digest.update((b"\n" if start > FIRST_ID else b"") + b"\n".join(vocabulary.tokens[start:end]))
        start, fingerprint = end, digest.hexdigest()[:16]
        found = next((known for known in KNOWN_VOCABULARIES if known.fingerprint == fingerprint), found)
    return found
