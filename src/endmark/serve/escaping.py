"""Escapes special-token text in a prompt that the engine will tokenize, and unescapes the model's copies of it.

An invisible character goes after the token's first character, so that no tokenizer sees the token.
"""

import re
from collections.abc import Iterable

from endmark.backends.errors import RequestError

ZERO_WIDTH_SPACE = "\u200b"
# The later characters are for a request that already has a zero-width space in such a position.
_INVISIBLE = (ZERO_WIDTH_SPACE, "\u2060", "\u200c", "\u200d", "\u2063", "\u2062", "\u2061", "\ufeff")


def _as_json_escape(character: str) -> str:
    return f"u{ord(character):04x}"


class Escape:
    """Matches an invisible character after a special token's first character, literal or as a JSON escape."""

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
        """Chooses an escape that the client has not written, so that unescaping removes only what we inserted."""
        written, tokens = "\0".join(texts), list(tokens)
        for character in _INVISIBLE:
            if not (escape := cls(character, tokens)).complete.search(written):
                return escape
        raise RequestError(
            "special-token text cannot be escaped, "
            "because the request already uses every invisible character in that position"
        )


class Unescaper:
    """Removes the escapes from a streamed answer, chunk by chunk."""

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
