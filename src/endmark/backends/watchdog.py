"""Tells an engine that ignores a cancellation from one that is only slow.

llama-server acts on a cancellation between two batches, and most builds say nothing during one. So it gets as long
as a batch of the pending prompts can take at this engine's own speed.
"""

import asyncio
import time

from endmark.backends.client import EngineError
from endmark.backends.llama_server import LlamaServer

# llama-server looks once a second whether its client is still there.
_NOTICE_SECONDS = 2
_POLL_SECONDS = 1
_LEAST_SECONDS = 10
# For one step of every slot, and for what a chat template adds to a prompt.
_LEAST_TOKENS = 64
# A batch deep in a long context is slower than the first.
_MOST_BATCHES = 4
# For a prompt whose cost its size does not show, such as an image.
_UNKNOWN_PROMPT_SECONDS = 1800


class Watchdog:
    def __init__(self, engine: LlamaServer, batch: int, seconds_per_token: float | None) -> None:
        """`seconds_per_token` is for a single token, which is slower than one in a batch."""
        self._engine, self._workload = engine, engine.client.workload
        self._batch, self._seconds_per_token = batch, seconds_per_token

    async def sees_a_cancellation_ignored(self) -> bool:
        """Returns at once if there is none, and otherwise when the engine has stopped or its time is up."""
        if self._workload.cancelled_at is None:
            return False
        try:
            return not await self._stops_in_time()
        except TimeoutError:
            return True
        except EngineError:  # It has died, and so is no longer at work.
            return False
        finally:
            self._workload.forget_cancellations()

    async def _stops_in_time(self) -> bool:
        workload, last_wanted = self._workload, time.monotonic()
        while True:
            # A request that is sent later waits behind this question, so it cannot delay the answer.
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
