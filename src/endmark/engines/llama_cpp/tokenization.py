"""How a build of llama.cpp turns text into ids, given a header (`llama_vocab::impl::tokenize`)."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE, Tokenizer
from endmark.engines.llama_cpp.builds import Build
from endmark.engines.llama_cpp.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.values import ValueType

MODEL_OF_KIND = {BYTE_LEVEL: "gpt2", SENTENCEPIECE: "llama", UNIGRAM: "t5", WORDPIECE: "bert"}
SENTENCEPIECE_BY_MERGES = "gemma4"
# The types that it takes for each array, the usual one first.
ITEM_TYPES = {
    keys.TOKENS: (ValueType.STRING,),
    keys.MERGES: (ValueType.STRING,),
    keys.SCORES: (ValueType.FLOAT32, ValueType.INT32),
    keys.CHARSMAP: (ValueType.UINT8, ValueType.INT8),
}

_PADDED_TABLES = ("inkling2",)
_BORROWED_TABLES = ("eagle3",)
_ENCODERS = ("bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2")
_WITHOUT_CACHE = (
    *_ENCODERS,
    *("jina-bert-v3", "neo-bert", "eurobert", "modern-bert", "gemma-embedding", "gemma-embedding2"),
    *("dream", "llada", "llada-moe", "rnd1", "t5encoder"),
)


def items(metadata: Metadata, key: str) -> Any:
    """The array under `key`, or None if there is none that llama.cpp would take."""
    value = metadata.values.get(key)
    return value.data if value and value.item_type in ITEM_TYPES[key] else None


def pre_name(metadata: Metadata) -> str:
    return metadata.text(keys.PRE_TOKENIZER) or DEFAULT


def reads_pre(metadata: Metadata, build: Build) -> bool:
    model = metadata.text(keys.TOKENIZER_MODEL)
    return model in build.tokenizers and build.tokenizers[model].is_bpe and model != SENTENCEPIECE_BY_MERGES


def applied_tokenizer(metadata: Metadata, llama_vocab: LlamaVocab) -> Tokenizer:
    model, build = metadata.text(keys.TOKENIZER_MODEL), llama_vocab.build

    def flag(key: str, default: bool) -> bool:
        stated = metadata.flag(key) if key in build.settings else None
        return default if stated is None else stated

    unknown = metadata.token(keys.UNK)
    base = Tokenizer(
        kind=model, vocabulary=metadata.vocabulary, markers=llama_vocab.by_name, names_unknown=unknown is not None
    )
    unknown = llama_vocab.tokenizer.other_ids.get(keys.UNK) if unknown is None else unknown
    if llama_vocab.tokenizer.is_bpe:
        return _by_merges(metadata, build, base)
    if model == MODEL_OF_KIND[SENTENCEPIECE]:
        space_prefix = flag(keys.SPACE_PREFIX, True)
        return replace(base, kind=SENTENCEPIECE, scores=_scores(metadata), space_prefix=space_prefix, marker_space=True)
    if model == MODEL_OF_KIND[UNIGRAM]:
        squeezes = flag(keys.SQUEEZE_SPACES, False)
        return replace(
            base,
            kind=UNIGRAM,
            unknown=unknown,
            scores=_scores(metadata),
            space_prefix=flag(keys.SPACE_PREFIX, False) or squeezes,  # To squeeze, it puts a space before each word.
            marker_space=True,
            squeezes_spaces=squeezes,
            composes=flag(keys.NFC, False),
            charsmap=bytes(items(metadata, keys.CHARSMAP) or b""),
        )
    if model == MODEL_OF_KIND[WORDPIECE]:
        lowercases = flag(keys.LOWERCASE, True)
        accents = flag(keys.STRIP_ACCENTS, lowercases)
        return replace(base, kind=WORDPIECE, unknown=unknown, lowercases=lowercases, strips_accents=accents)
    return base


def _by_merges(metadata: Metadata, build: Build, base: Tokenizer) -> Tokenizer:
    name = pre_name(metadata) if reads_pre(metadata, build) else SENTENCEPIECE_BY_MERGES
    prepends = keys.PREPEND_SCHEME in build.settings and metadata.text(keys.PREPEND_SCHEME) == "first"
    base = replace(base, merges=items(metadata, keys.MERGES), space_prefix=prepends, marker_space=False)
    row = pre_tokenizers(build).get(name)
    if row is None:
        return replace(base, kind=BYTE_LEVEL)  # The build refuses the file.
    if row.escapes_spaces:
        return replace(base, kind=SENTENCEPIECE, space_prefix=prepends or row.prepends, marker_space=row.prepends)
    if row.pre_tokenizer is None:
        return replace(base, kind=f"{name} BPE")
    return replace(base, kind=BYTE_LEVEL, pre_tokenizer=row.pre_tokenizer, ignores_merges=row.ignores_merges)


def _scores(metadata: Metadata) -> Sequence[float] | None:
    """Without the key, every score is zero."""
    if keys.SCORES not in metadata.values:
        return array("f", [0]) * len(metadata.vocabulary)
    scores: Sequence[float] | None = items(metadata, keys.SCORES)
    return scores


def needs_merges(metadata: Metadata) -> bool:
    return metadata.text(keys.PRE_TOKENIZER) != "kimi-k2"


def refuses_rows(metadata: Metadata, rows: int) -> bool:
    """Whether it refuses an embedding table of that many rows."""
    size = len(metadata.vocabulary)
    if metadata.architecture in _PADDED_TABLES:
        return rows < size
    return rows != size and metadata.architecture not in _BORROWED_TABLES


def is_encoder(metadata: Metadata) -> bool:
    return metadata.architecture in _ENCODERS


def is_bidirectional(metadata: Metadata) -> bool:
    """An architecture without a cache does so whatever the key says (`llama_model::create_memory`)."""
    return metadata.architecture in _WITHOUT_CACHE or metadata.flag(metadata.key(keys.CAUSAL)) is False
