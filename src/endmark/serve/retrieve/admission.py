"""Bounds the memory of the embedding and reranking requests that are being worked on.

Token ids and vectors take tens of times the memory of a request's text, so a request waits here before it is tokenized.
"""

import asyncio
import math
from collections.abc import Iterable

# The tokens of all running requests of one size class, unless that would admit fewer than `_LEAST_REQUESTS`.
_TOKENS_PER_CLASS = 1 << 20
_LEAST_REQUESTS = 2
# An input's vector takes about as much memory as this many ids.
_TOKENS_PER_VECTOR = 128


class Admission:
    """Sorts requests into classes by size, in steps of four, so that none waits for a much larger one."""

    def __init__(self, max_input_tokens: int) -> None:
        self._max_input_tokens = max_input_tokens
        self._classes: dict[int, asyncio.Semaphore] = {}

    def turn(self, lengths: Iterable[int]) -> asyncio.Semaphore:
        """Returns what a request must hold while it runs. `lengths` has each input's number of characters or ids."""
        tokens = sum(min(length, self._max_input_tokens) + _TOKENS_PER_VECTOR for length in lengths)
        most_tokens = 4 ** math.ceil(math.log(tokens, 4))
        if most_tokens not in self._classes:
            self._classes[most_tokens] = asyncio.Semaphore(max(_LEAST_REQUESTS, _TOKENS_PER_CLASS // most_tokens))
        return self._classes[most_tokens]
