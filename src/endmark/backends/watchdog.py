"""Distinguishes an engine that ignores a cancellation from one that is merely slow.

llama-server acts on a cancellation only between two batches, and most builds do not respond during a batch. So the
timeout is the time that a batch of the pending prompts can take at this engine's measured speed.
"""

import asyncio
import time

from endmark.backends.errors import EngineError
from endmark.backends.llama_server import LlamaServer

# llama-server checks once a second whether its client is still connected.
_NOTICE_SECONDS = 2
_POLL_SECONDS = 1
_LEAST_SECONDS = 10
# For one step of every slot, and for what a chat template adds to a prompt.
_LEAST_TOKENS = 64
# A batch deep in a long context is slower than the first.
_MOST_BATCHES = 4
# For a prompt whose cost cannot be estimated from its size, such as one with an image.
_UNKNOWN_PROMPT_SECONDS = 1800


class Watchdog:
    def __init__(self, engine: LlamaServer, batch: int, seconds_per_token: float | None) -> None:
        """`seconds_per_token` was measured on a single token, which is slower than a token in a batch."""
        self._engine, self._workload = engine, engine.client.workload
        self._batch, self._seconds_per_token = batch, seconds_per_token

    async def is_stuck_after_cancellation(self) -> bool:
        """Returns False at once if nothing was cancelled. Otherwise waits until the engine has stopped or timed out."""
        if self._workload.cancelled_at is None:
            return False
        try:
            return not await self._stops_in_time()
        except TimeoutError:
            return True
        except EngineError:  # The engine has died, so it is not stuck.
            return False
        finally:
            self._workload.forget_cancellations()

    async def _stops_in_time(self) -> bool:
        workload, last_wanted = self._workload, time.monotonic()
        while True:
            # Requests that are sent later queue behind this query, so they cannot delay its answer.
            asked, allowed = time.monotonic(), self._allowed_seconds()
            count = await asyncio.wait_for(self._engine.task_count(), allowed)
            has_noticed = asked - (workload.cancelled_at or 0) > _NOTICE_SECONDS
            if has_noticed and count <= len(workload.awaited):
                return True
            if workload.awaited or not has_noticed:
                last_wanted = time.monotonic()
            elif asked - last_wanted > allowed:
                return False
            await asyncio.sleep(_POLL_SECONDS)

    def _allowed_seconds(self) -> float:
        tokens = min(self._workload.prompt_bytes, _MOST_BATCHES * self._batch)
        if tokens and (self._seconds_per_token is None or self._engine.takes_media):
            return _UNKNOWN_PROMPT_SECONDS
        return _LEAST_SECONDS + (_LEAST_TOKENS + tokens) * (self._seconds_per_token or 0)
