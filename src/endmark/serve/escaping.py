"""Escapes special-token text in a prompt that the engine will tokenize, and unescapes the model's copies of it.

An invisible character goes after the token's first character, so that no tokenizer sees the token.
"""

import re
from collections.abc import Iterable

from endmark.serve.errors import Refusal

ZERO_WIDTH_SPACE = "\u200b"
# The others are for a request that has the first in such a place already.
_INVISIBLE = (ZERO_WIDTH_SPACE, "\u2060", "\u200c", "\u200d", "\u2063", "\u2062", "\u2061", "\ufeff")


def _as_json_escape(character: str) -> str:
    return f"u{ord(character):04x}"


class Escape:
    """One invisible character after the first character of a special token, also spelled as in JSON or Python."""

    def __init__(self, character: str, tokens: Iterable[str]) -> None:
        self.character = character
        firsts = sorted({text[0] for text in tokens})
        first = "|".join([*map(re.escape, firsts), *(rf"\\{_as_json_escape(each)}" for each in firsts)])
        spelled = _as_json_escape(character)
        starts = "|".join(spelled[:length] for length in range(len(spelled)))
        # Source code inside a tool call's JSON has its backslashes doubled.
        self.complete = re.compile(rf"({first})(?:{character}|\\{{1,4}}{spelled})+", re.IGNORECASE)
        self.unfinished = re.compile(rf"(?:{first})(\\{{1,4}}(?:{starts}))\Z", re.IGNORECASE)

    @classmethod
    def unused_in(cls, texts: Iterable[str], tokens: Iterable[str]) -> "Escape":
        """One that the client has not written itself, so that whatever is taken out of the answer is ours."""
        written, tokens = "\0".join(texts), list(tokens)
        for character in _INVISIBLE:
            if not (escape := cls(character, tokens)).complete.search(written):
                return escape
        raise Refusal("special-token text cannot be escaped, as the request has every invisible character inside it")


class Unescaper:
    """Takes an answer piece by piece, and gives it back without the escapes."""

    _LONGEST_FIRST_CHARACTER = len(r"\u003c")

    def __init__(self, escape: Escape) -> None:
        self._escape = escape
        self._shown = ""
        self._held = ""

    def feed(self, text: str) -> str:
        text, start = self._escape.complete.sub(r"\1", self._shown + self._held + text), len(self._shown)
        unfinished = self._escape.unfinished.search(text)
        end = unfinished.start(1) if unfinished else len(text)
        self._shown, self._held = text[:end][-self._LONGEST_FIRST_CHARACTER :], text[end:]
        return text[start:end]

    def flush(self) -> str:
        held, self._held, self._shown = self._held, "", ""
        return held
