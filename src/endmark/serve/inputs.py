"""Turns an embedder's or reranker's text into ids that fit."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass

from endmark.serve.encoding import Encoder
from endmark.serve.errors import Refusal
from endmark.serve.requests import MAX_BATCH
from endmark.serve.served import Served
from endmark.weights.tokenizer import SourceTokenizer

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTERS_FOR_A_THREAD = 1 << 16


@dataclass(frozen=True)
class Inputs:
    served: Served
    encoder: Encoder
    tokenizer: SourceTokenizer | None
    limit: int
    """The most tokens that the engine takes."""

    async def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Without prefix or suffix."""
        if self.tokenizer is None:
            return await self.encoder.untrusted(texts)
        if any(_LONE_SURROGATE.search(text) for text in texts):
            raise Refusal("the text is not valid Unicode")
        if sum(map(len, texts)) < _CHARACTERS_FOR_A_THREAD:
            return self.tokenizer.encode(texts)
        return await asyncio.to_thread(self.tokenizer.encode, texts)

    def room(self, truncate: bool | None) -> tuple[int, bool]:
        """The most tokens that an input may have, and whether a longer one is cut. Cuts are made as the source's."""
        if not (self.served.policy.truncate if truncate is None else truncate):
            return self.limit, False
        return min(self.limit, (self.tokenizer and self.tokenizer.max_length) or self.limit), True


def check_batch(count: int, field: str) -> None:
    if count > MAX_BATCH:
        raise Refusal(f"{field} has {count} items, past the limit of {MAX_BATCH}", field, 413)


def too_long(field: str, index: int, length: int, limit: int) -> Refusal:
    return Refusal(f'{field} {index} has {length} tokens, past the limit of {limit}; "truncate": true cuts it', field)


def cut_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that `tokenizers` leaves a pair with: the longer gives way first."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
