"""A model's tokens and their types."""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cached_property

from endmark.text import excerpt, listed


class TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# The shapes that special tokens take: <|im_end|>, <turn|>, [INST], [|endofturn|].
SPECIAL_TOKEN_SHAPE = re.compile(r"<(?!0x..>)(?=[^<>]{0,64}\w)[^<>\s]{1,64}>|\[(?=[^\[\]]{0,64}\w\w)[^\[\]\s]{2,64}\]")

# The types that an engine looks for in a prompt before it splits the rest.
_MATCHED_WHOLE = frozenset(map(int, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)))
_RARE = _MATCHED_WHOLE | {int(TokenType.BYTE)}
_BLOCK = 1024
_MAX_SEARCHES = 16


class Vocabulary:
    """Tokens by id and by text. Texts stay bytes, because few of them are ever looked at."""

    def __init__(self, tokens: Sequence[bytes], types: Sequence[int], texts: frozenset[bytes] | None = None) -> None:
        self.tokens = tokens
        self.types = types
        # A set and a few searches cost half of what a dict of every token does.
        self._texts = frozenset(tokens) if texts is None else texts
        self._found: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: int | None) -> bool:
        return token is not None and 0 <= token < len(self.tokens)

    def retyped(self, types: Sequence[int]) -> "Vocabulary":
        return Vocabulary(self.tokens, types, self._texts)

    def holds(self, text: str) -> bool:
        return text.encode(errors="replace") in self._texts

    def find(self, text: str) -> int | None:
        wanted = text.encode(errors="replace")
        if wanted not in self._texts:
            return None
        if text in self.matched_whole:
            return self.matched_whole[text]
        if wanted not in self._found:
            few = len(self._found) < _MAX_SEARCHES
            self._found |= {wanted: self.tokens.index(wanted)} if few else self._all_ids()
        return self._found[wanted]

    def _all_ids(self) -> dict[bytes, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    def find_all(self, texts: Iterable[str]) -> list[int]:
        return [token for text in texts if (token := self.find(text)) is not None]

    def text(self, token: int) -> str:
        return self.tokens[token].decode(errors="replace")

    def type(self, token: int) -> int:
        return self.types[token] if token < len(self.types) else TokenType.NORMAL

    def is_control(self, token: int) -> bool:
        return self.type(token) in (TokenType.CONTROL, TokenType.UNKNOWN)

    def is_plain_text(self, token: int) -> bool:
        """Whether neither its type nor its spelling marks the token as special."""
        return not self.is_control(token) and not SPECIAL_TOKEN_SHAPE.fullmatch(self.text(token).lstrip("▁_ "))

    def describe(self, token: int) -> str:
        """`<|im_end|> (2)`, safe to print."""
        if token not in self:
            return f"id {token}"
        text = excerpt(self.text(token))
        return f'"{text}" ({token})' if self.is_plain_text(token) else f"{text} ({token})"

    def describe_all(self, tokens: Iterable[int]) -> str:
        return listed(map(self.describe, tokens)) or "nothing"

    def describe_pair(self, pair: Iterable[int | str] | None) -> str:
        return " ".join(item if isinstance(item, str) else self.describe(item) for item in pair or ()) or "none"

    @cached_property
    def matched_whole(self) -> dict[str, int]:
        """The tokens that are never split when a prompt spells them."""
        return {self.text(token): token for token in self._rare if self.types[token] in _MATCHED_WHOLE}

    @property
    def byte_tokens(self) -> list[int]:
        return [token for token in self._rare if self.types[token] == TokenType.BYTE]

    @cached_property
    def _rare(self) -> list[int]:
        """The ids with a type in `_RARE`. They lie together, so most blocks of ids are skipped in one step."""
        ids: list[int] = []
        for start in range(0, len(self), _BLOCK):
            types = self.types[start : min(start + _BLOCK, len(self))]
            if not _RARE.isdisjoint(types):
                ids += [token for token, kind in enumerate(types, start) if kind in _RARE]
        return ids

    @cached_property
    def duplicate(self) -> tuple[int, int] | None:
        """Two ids with one text. Empty tokens do not count, as llama.cpp names them by their id."""
        if len(self._texts) == len(self.tokens):
            return None
        ids = self._all_ids()
        pairs = ((token, ids[text]) for token, text in enumerate(self.tokens) if text)
        return next((pair for pair in pairs if pair[0] != pair[1]), None)
