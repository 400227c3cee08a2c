"""A source's own tokenizer, for the scripts on which llama.cpp's differs."""

import logging
from collections.abc import Sequence

from tokenizers import Tokenizer

from endmark.errors import SourceError
from endmark.source.files import read_text
from endmark.source.matching import MatchedSource, has_same_ids

_log = logging.getLogger("endmark")


class SourceTokenizer:
    def __init__(self, text: str, max_length: int | None, lowercases: bool, parse_special: bool) -> None:
        self._tokenizer = Tokenizer.from_str(text)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = not parse_special
        self._lowercases = lowercases
        self.max_length = max_length

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # One at a time: the batch call starts a pool of threads, which would take cores from the engine.
        prepared = (text.lower() if self._lowercases else text for text in texts)
        return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in prepared]


def source_tokenizer(matched: MatchedSource | None, parse_special: bool) -> SourceTokenizer | None:
    source = matched.source if matched else None
    text = source and read_text(source.files, source.folder + "tokenizer.json")
    if not matched or not source or not text:
        return None
    if not has_same_ids(source, matched.vocabulary):
        _log.warning("some of the source's tokens are not the GGUF's, so the engine's tokenizer is used")
        return None
    try:
        return SourceTokenizer(text, source.max_length, source.lowercases, parse_special)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise SourceError(f"{source.name}: tokenizer.json cannot be loaded: {error}") from error
