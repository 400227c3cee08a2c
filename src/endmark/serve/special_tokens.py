"""Finds the text of special tokens in untrusted input, and escapes it so that it is tokenized as plain text."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from json import dumps, loads
from typing import Any

from endmark.contract.vocabulary import Vocabulary

_LONGEST_TOKEN = 200


def _trie_pattern(texts: list[str]) -> str:
    """Builds a trie-shaped regex for the longest of the sorted `texts`.

    Thousands of plain alternatives would be slow.
    """
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in group])
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""


class SpecialTokens:
    """A set of special tokens, matched by their text."""

    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        texts = ((vocabulary.text(token), token) for token in tokens)
        self.ids = {text: token for text, token in texts if len(text.strip()) > 1 and len(text) <= _LONGEST_TOKEN}
        pattern = _trie_pattern(sorted(self.ids)) or "(?!)"
        self._pattern = re.compile(f"({pattern})")
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def ids_in(self, text: str) -> set[int]:
        return {self.ids[found] for found in self._pattern.findall(text)}

    def removed(self, text: str) -> str:
        return self._pattern.sub("", text)

    def split(self, text: str) -> Iterator[int | str]:
        """Yields the ids of the special tokens, and the text between them."""
        for index, part in enumerate(self._pattern.split(text)):
            yield from [self.ids[part]] if index % 2 else filter(None, [part])

    def escape_text(self, text: str, separator: str) -> str:
        """Inserts `separator` after the first character of each special token, so that no tokenizer matches it."""
        return self._first_character.sub(lambda first: first[0] + separator, text) if self.occur_in(text) else text

    def escape_value(self, value: Any, separator: str) -> Any:
        """Returns a copy of a JSON value with every special token escaped, even one that spans adjacent text parts."""
        if isinstance(value, str):
            return self.escape_text(value, separator)
        if isinstance(value, list):
            return [self.escape_value(item, separator) for item in self._with_parts_joined(value)]
        if not isinstance(value, dict):
            return value
        escaped = {self.escape_text(key, separator): self.escape_value(item, separator) for key, item in value.items()}
        if isinstance(arguments := value.get("arguments"), str):
            with suppress(ValueError):  # The engine parses tool arguments, which turns `\u003c` back into `<`.
                if (safe := self.escape_value(parsed := loads(arguments), separator)) != parsed:
                    escaped["arguments"] = dumps(safe, ensure_ascii=False)
        return escaped

    def escape_each(self, values: list[Any], separator: str) -> list[Any]:
        """Escapes each value separately, for values that no template concatenates."""
        return [self.escape_value(value, separator) for value in values]

    def _with_parts_joined(self, items: list[Any]) -> list[Any]:
        joined = []
        for is_text, group in groupby(items, lambda item: isinstance(item, dict) and isinstance(item.get("text"), str)):
            parts = list(group)
            texts = [part["text"] for part in parts] if is_text else []
            spans = len(texts) > 1 and (self.occur_in("".join(texts)) or self.occur_in("".join(map(str.strip, texts))))
            joined += [parts[0] | {"text": "".join(texts)}] if spans else parts
        return joined
