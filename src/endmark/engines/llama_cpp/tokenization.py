"""How a build of llama.cpp turns text into ids, given a header (`llama_vocab::impl::tokenize`)."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE, Tokenizer
from endmark.engines.llama_cpp.builds import Build
from endmark.engines.llama_cpp.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.values import Value, ValueType
from endmark.models.architectures import BERT_ARCHITECTURES, DIFFUSION_ARCHITECTURES, ENCODER_ARCHITECTURES

MODEL_OF_KIND = {BYTE_LEVEL: "gpt2", SENTENCEPIECE: "llama", UNIGRAM: "t5", WORDPIECE: "bert"}
SENTENCEPIECE_BY_MERGES = "gemma4"
# The item types that llama.cpp takes for each array, the usual one first.
ITEM_TYPES = {
    keys.TOKENS: (ValueType.STRING,),
    keys.MERGES: (ValueType.STRING,),
    keys.SCORES: (ValueType.FLOAT32, ValueType.INT32),
    keys.CHARSMAP: (ValueType.UINT8, ValueType.INT8),
}

# Architectures for which llama.cpp does something special. Those in models/ say what the model needs.
_PADDED_TABLES = ("inkling2",)
_BORROWED_TABLES = ("eagle3",)
_ENCODERS = tuple(name for name in BERT_ARCHITECTURES if name != "jina-bert-v3")
_WITHOUT_CACHE = (*(name for name in ENCODER_ARCHITECTURES if name != "llama-embed"), *DIFFUSION_ARCHITECTURES)


class KeyType(NamedTuple):
    type: ValueType
    item_types: tuple[ValueType, ...] = ()

    def accepts(self, value: Value) -> bool:
        return value.item_type in self.item_types if self.item_types else value.type is self.type

    def __str__(self) -> str:
        return f"an array of {self.item_types[0].name}" if self.item_types else self.type.name


def array_under(metadata: Metadata, key: str) -> Any:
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
        kind=model,
        vocabulary=metadata.vocabulary,
        control_tokens=llama_vocab.by_name,
        names_unknown=unknown is not None,
    )
    unknown = llama_vocab.tokenizer.other_ids.get(keys.UNK) if unknown is None else unknown
    if llama_vocab.tokenizer.is_bpe:
        return _by_merges(metadata, build, base)
    if model == MODEL_OF_KIND[SENTENCEPIECE]:
        space_prefix = flag(keys.SPACE_PREFIX, True)
        return replace(
            base, kind=SENTENCEPIECE, scores=_scores(metadata), space_prefix=space_prefix, space_after_special=True
        )
    if model == MODEL_OF_KIND[UNIGRAM]:
        squeezes = flag(keys.SQUEEZE_SPACES, False)
        return replace(
            base,
            kind=UNIGRAM,
            unknown=unknown,
            scores=_scores(metadata),
            space_prefix=flag(keys.SPACE_PREFIX, False) or squeezes,  # To squeeze, it puts a space before each word.
            space_after_special=True,
            squeezes_spaces=squeezes,
            composes=flag(keys.NFC, False),
            charsmap=bytes(array_under(metadata, keys.CHARSMAP) or b""),
        )
    if model == MODEL_OF_KIND[WORDPIECE]:
        lowercases = flag(keys.LOWERCASE, True)
        accents = flag(keys.STRIP_ACCENTS, lowercases)
        return replace(base, kind=WORDPIECE, unknown=unknown, lowercases=lowercases, strips_accents=accents)
    return base


def _by_merges(metadata: Metadata, build: Build, base: Tokenizer) -> Tokenizer:
    name = pre_name(metadata) if reads_pre(metadata, build) else SENTENCEPIECE_BY_MERGES
    prepends = keys.PREPEND_SCHEME in build.settings and metadata.text(keys.PREPEND_SCHEME) == "first"
    base = replace(base, merges=array_under(metadata, keys.MERGES), space_prefix=prepends, space_after_special=False)
    row = pre_tokenizers(build).get(name)
    if row is None:
        return replace(base, kind=BYTE_LEVEL)  # The build refuses the file.
    if row.escapes_spaces:
        return replace(
            base, kind=SENTENCEPIECE, space_prefix=prepends or row.prepends, space_after_special=row.prepends
        )
    if row.pre_tokenizer is None:
        return replace(base, kind=f"{name} BPE")
    return replace(base, kind=BYTE_LEVEL, pre_tokenizer=row.pre_tokenizer, ignores_merges=row.ignores_merges)


def _scores(metadata: Metadata) -> Sequence[float] | None:
    """Without the key, every score is zero."""
    if keys.SCORES not in metadata.values:
        return array("f", [0]) * len(metadata.vocabulary)
    scores: Sequence[float] | None = array_under(metadata, keys.SCORES)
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


def key_schema(metadata: Metadata, vocab: LlamaVocab) -> dict[str, KeyType]:
    """The type that the build demands of each key that it reads for this file. With any other, it refuses the file."""
    tokenizer_type, schema = metadata.text(keys.TOKENIZER_MODEL), dict[str, KeyType]()
    arrays = {
        keys.MERGES: vocab.tokenizer.is_bpe,
        keys.SCORES: True,
        keys.CHARSMAP: tokenizer_type == MODEL_OF_KIND[UNIGRAM],
    }
    schema |= {key: KeyType(ValueType.ARRAY, ITEM_TYPES[key]) for key, is_read in arrays.items() if is_read}
    for key in sorted(vocab.build.settings):
        schema[key] = KeyType(ValueType.STRING if key == keys.PREPEND_SCHEME else ValueType.BOOL)
    schema[keys.PRE_TOKENIZER] = KeyType(ValueType.STRING)
    numbers = (*keys.OLD_FIM_KEYS.values(), keys.SEGMENT_COUNT, *keys.ID_KEYS, metadata.pooling_key)
    schema |= dict.fromkeys(numbers, KeyType(ValueType.UINT32))
    schema |= dict.fromkeys((*keys.FLAGS, metadata.key(keys.CAUSAL)), KeyType(ValueType.BOOL))
    return schema | dict.fromkeys((keys.TOKEN_TYPES, keys.SUPPRESS), KeyType(ValueType.ARRAY, (ValueType.INT32,)))
