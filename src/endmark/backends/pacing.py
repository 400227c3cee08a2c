"""Splits a retrieval request into several calls to an engine.

llama-server works through all of a call's inputs in order, and can miss a disconnect meanwhile. So other clients get
their turn, and a cancellation is sure to take effect, only between calls.
"""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from endmark.backends.retrieval import in_groups

# A call of this many tokens still hides its own overhead.
_LEAST_TOKENS = 512
_MOST_TOKENS = 32768
_SECONDS_PER_CALL = 0.5

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Pacing:
    def __init__(self, follows_speed: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        """With `follows_speed`, calls are sized to take about the same time on any model and hardware."""
        self._least = _LEAST_TOKENS if follows_speed else _MOST_TOKENS
        self._tokens = self._least
        self._clock = clock

    async def in_calls(
        self,
        call: Callable[[list[_Item]], Awaitable[_Result]],
        items: Iterable[_Item],
        tokens_of: Callable[[_Item], int],
        most_tokens: int = _MOST_TOKENS,
    ) -> list[_Result]:
        """Gives `call` one group of consecutive items after another, and returns its result for each group."""
        results, remaining = [], iter(items)
        while group := next(in_groups(remaining, tokens_of, min(self._tokens, most_tokens)), None):
            started = self._clock()
            results.append(await call(group))
            if (tokens := sum(map(tokens_of, group))) >= self._least:
                self._tokens = max(self._least, int(tokens * _SECONDS_PER_CALL / (self._clock() - started)))
        return results
