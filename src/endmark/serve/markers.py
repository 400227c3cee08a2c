"""Finds special tokens' text in untrusted text, and keeps it text."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from json import dumps, loads
from typing import Any

from endmark.contract.vocabulary import Vocabulary

_LONGEST_MARKER = 200


def _trie_pattern(texts: list[str]) -> str:
    """A pattern for the longest of sorted `texts`. Thousands of plain alternatives would be tried one by one."""
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in group])
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""


class Markers:
    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        texts = ((vocabulary.text(token), token) for token in tokens)
        self.ids = {text: token for text, token in texts if len(text.strip()) > 1 and len(text) <= _LONGEST_MARKER}
        pattern = _trie_pattern(sorted(self.ids)) or "(?!)"
        self._marker = re.compile(f"({pattern})")
        self._first_character = re.compile(f"(?={pattern}).", re.DOTALL)

    def occur_in(self, text: str) -> bool:
        return self._marker.search(text) is not None

    def ids_in(self, text: str) -> set[int]:
        return {self.ids[marker] for marker in self._marker.findall(text)}

    def removed(self, text: str) -> str:
        return self._marker.sub("", text)

    def split(self, text: str) -> Iterator[int | str]:
        """The ids of the markers, and the text between them."""
        for index, part in enumerate(self._marker.split(text)):
            yield from [self.ids[part]] if index % 2 else filter(None, [part])

    def broken_up(self, text: str, filler: str) -> str:
        """`text` with `filler` after the first character of each marker, so that no tokenizer sees one."""
        return self._first_character.sub(lambda first: first[0] + filler, text) if self.occur_in(text) else text

    def defused(self, value: Any, filler: str) -> Any:
        """A copy of part of a request with every marker broken up, also one that a template would put together."""
        if isinstance(value, str):
            return self.broken_up(value, filler)
        if isinstance(value, list):
            return [self.defused(item, filler) for item in self._with_parts_joined(value)]
        if not isinstance(value, dict):
            return value
        defused = {self.broken_up(key, filler): self.defused(item, filler) for key, item in value.items()}
        if isinstance(arguments := value.get("arguments"), str):
            with suppress(ValueError):  # The engine parses them, which would undo JSON's own escapes.
                if (safe := self.defused(parsed := loads(arguments), filler)) != parsed:
                    defused["arguments"] = dumps(safe, ensure_ascii=False)
        return defused

    def each_defused(self, values: list[Any], filler: str) -> list[Any]:
        """For values that no template puts together."""
        return [self.defused(value, filler) for value in values]

    def _with_parts_joined(self, items: list[Any]) -> list[Any]:
        joined = []
        for is_text, group in groupby(items, lambda item: isinstance(item, dict) and isinstance(item.get("text"), str)):
            parts = list(group)
            texts = [part["text"] for part in parts] if is_text else []
            spans = len(texts) > 1 and (self.occur_in("".join(texts)) or self.occur_in("".join(map(str.strip, texts))))
            joined += [parts[0] | {"text": "".join(texts)}] if spans else parts
        return joined
