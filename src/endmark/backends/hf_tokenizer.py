"""Runs a source's own tokenizer with the `tokenizers` library, because llama.cpp tokenizes some texts differently."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.hf.files import read_json, read_text
from endmark.formats.hf.matching import MatchedSource, has_same_ids
from endmark.formats.hf.source import Source
from endmark.models.hf_classes import GENERIC_TOKENIZERS
from endmark.models.special_tokens import WORDPIECE_UNKNOWN

_LONG_TEXT = 1 << 15
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_log = logging.getLogger("endmark")


class HfTokenizer:
    def __init__(self, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._tokenizer = tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = not parse_special

    def encode(self, texts: Sequence[str], force_parse_special: bool = False) -> list[list[int]]:
        """With `force_parse_special`, special tokens are parsed even without --parse-special."""
        tokenizer = self._parsing if force_parse_special else self._tokenizer
        return [_ids(tokenizer, text) for text in texts]

    def split_by(self, pattern: str) -> "HfTokenizer":
        """The same byte-level tokenizer, with this pattern as its whole pre-tokenizer."""
        copy = Tokenizer.from_str(self._tokenizer.to_str())
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        copy.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
        return HfTokenizer(copy, parse_special=True)

    @cached_property
    def _parsing(self) -> Tokenizer:
        """A copy that parses special tokens.

        The original is not reconfigured, because another thread may be using it.
        """
        copy = Tokenizer.from_str(self._tokenizer.to_str())
        copy.encode_special_tokens = False
        return copy


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # The batch call starts a thread pool, which takes cores from the engine. But only that call releases the GIL.
    if len(text) > _LONG_TEXT:
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def trusted_source_tokenizer(resolved: ResolvedModel, parse_special: bool) -> HfTokenizer | None:
    """Returns None if the source's tokenizer is certainly damaged.

    One that is only suspect is used, as in sentence-transformers.
    """
    if resolved.ignores_source_tokenizer:
        _log.warning("the source's tokenizer is damaged, or --set pre overrules it, so the GGUF's is used")
        return None
    return source_tokenizer(resolved.matched_source, parse_special)


def source_tokenizer(matched: MatchedSource | None, parse_special: bool) -> HfTokenizer | None:
    if matched is None:
        return None
    source = matched.source
    if not has_same_ids(source, matched.vocabulary):
        _log.warning("some of the source's tokens are not the GGUF's, so the GGUF's tokenizer is used")
        return None
    text = read_text(source.files, source.folder + "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text) if text else _from_word_list(source)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise SourceError(f"{source.name}: its tokenizer cannot be loaded: {error}") from error
    if tokenizer is None:
        _log.warning("the source has no tokenizer.json, so the GGUF's tokenizer is used")
        return None
    _configure(tokenizer, source)
    return HfTokenizer(tokenizer, parse_special)


def _configure(tokenizer: Tokenizer, source: Source) -> None:
    """In transformers, a model-specific tokenizer class lets tokenizer_config.json override tokenizer.json."""
    config = read_json(source.files, source.folder + "tokenizer_config.json")
    if not source.tokenizer_class.startswith(GENERIC_TOKENIZERS):
        if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            for key, setting in _BERT_SETTINGS.items():
                if config[key]:
                    setattr(tokenizer.normalizer, setting, config[key].require(bool))
        pre_tokenizer = tokenizer.pre_tokenizer
        steps: Any = pre_tokenizer if isinstance(pre_tokenizer, pre_tokenizers.Sequence) else [pre_tokenizer]
        for step in steps:
            if isinstance(step, pre_tokenizers.ByteLevel) and config["add_prefix_space"]:
                step.add_prefix_space = config["add_prefix_space"].require(bool)
    if source.encoding.lowercases:
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _from_word_list(source: Source) -> Tokenizer | None:
    """Builds the WordPiece tokenizer of an old source that has only vocab.txt."""
    tokens, normalizer = source.tokens, source.encoding.normalizer
    if normalizer is None:
        return None
    tokenizer = Tokenizer(models.WordPiece(tokens.ids, unk_token=tokens.text_of("unk") or WORDPIECE_UNKNOWN))
    tokenizer.normalizer = normalizers.BertNormalizer(**asdict(normalizer))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_tokens([tokens.texts[token] for token, special in tokens.added.items() if not special])
    tokenizer.add_special_tokens([named.text for named in tokens.named.values() if named.text in tokens.ids])
    return tokenizer
