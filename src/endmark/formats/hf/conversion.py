"""Predicts the metadata that llama.cpp's converter writes for a source (gguf-py's `SpecialVocab`)."""

from typing import TYPE_CHECKING

from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.errors import SourceError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.values import Value, boolean, string, uint32
from endmark.models.gguf_conversion import DEFAULT_GGUF_TOKENIZER_MODEL, GGUF_ARCHITECTURES, GGUF_TOKENIZER_MODELS

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

_ID_KEYS = {"bos": keys.BOS, "eos": keys.EOS, "unk": keys.UNK, "sep": keys.SEP, "pad": keys.PAD}
_FALLBACK_ROLES = {"bos": "cls", "eos": "sep"}


def predict_metadata(source: "Source") -> Metadata:
    vocabulary = _vocabulary(source)
    architecture = GGUF_ARCHITECTURES.get(source.model_type, source.model_type or "unknown")
    values = {
        keys.ARCHITECTURE: string(architecture),
        keys.NAME: string(" ".join(source.model_names)),
        keys.TOKENIZER_MODEL: string(GGUF_TOKENIZER_MODELS.get(source.tokens.model_type, DEFAULT_GGUF_TOKENIZER_MODEL)),
    }
    for role, key in _ID_KEYS.items():
        text = source.tokens.text_of(role) or source.tokens.text_of(_FALLBACK_ROLES.get(role, role))
        if text and (token := vocabulary.find(text)) is not None:
            values[key] = uint32(token)
    if keys.EOS not in values and len(source.eos_ids.usual) == 1 and source.eos_ids.usual[0] in vocabulary:
        values[keys.EOS] = uint32(source.eos_ids.usual[0])
    _add_bos_and_eos_keys(source, values)
    if source.pooling and source.pooling.name in keys.POOLING_NAMES:
        values[f"{architecture}.pooling_type"] = uint32(keys.POOLING_NAMES.index(source.pooling.name))
    for name, template in source.templates.items():
        values[keys.CHAT_TEMPLATE + ("" if name == "default" else f".{name}")] = string(template)
    return Metadata(values, vocabulary)


def _add_bos_and_eos_keys(source: "Source", values: dict[str, Value]) -> None:
    """A GGUF keeps only the first added token, as BOS, and the last, as EOS. The former EOS then becomes EOT."""
    added = source.added_tokens
    if added.prefix is not None:
        values[keys.ADD_BOS] = boolean(bool(added.prefix))
    if added.prefix and (first := added.prefix[0].id) is not None:
        values[keys.BOS] = uint32(first)
    if added.suffix is not None:
        values[keys.ADD_EOS] = boolean(bool(added.suffix))
    if added.suffix and (last := added.suffix[-1].id) is not None:
        if values.get(keys.EOS, uint32(last)) != uint32(last):
            values[keys.EOT] = values[keys.EOS]
        values[keys.EOS] = uint32(last)
        if added.pair:
            values.setdefault(keys.SEP, uint32(last))
            values[keys.ADD_SEP] = boolean(added.pair.index("B") - added.pair.index("A") > 2)


def _vocabulary(source: "Source") -> Vocabulary:
    tokens = source.tokens
    if not tokens.texts:
        raise SourceError(f"{source.name}: no vocabulary: it needs tokenizer.json, vocab.json or vocab.txt")
    size = max(tokens.texts) + 1
    texts = [tokens.texts.get(token, f"[PAD{token}]").encode(errors="replace") for token in range(size)]
    types = [TokenType.NORMAL if token in tokens.texts else TokenType.UNUSED for token in range(size)]
    for token in tokens.added:
        types[token] = tokens.gguf_type_of_added(token)
    for named in tokens.named.values():
        if named.text in tokens.ids:
            types[tokens.ids[named.text]] = TokenType.CONTROL
    return Vocabulary(texts, types)
