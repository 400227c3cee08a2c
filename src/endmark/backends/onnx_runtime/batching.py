"""Gathers the inputs of concurrent requests into batches, fairly, and runs one batch at a time on a thread."""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

from endmark.backends.onnx_runtime.encoder import Interruption
from endmark.backends.retrieval import Array, ModelInput

Encode: TypeAlias = Callable[[Sequence[ModelInput], str, Interruption], list[Array]]


class BatchLimits(NamedTuple):
    tokens: int
    inputs: int


@dataclass(eq=False)
class _Request:
    inputs: Sequence[ModelInput]
    pooling: str
    finished: asyncio.Future[None]
    vectors: dict[int, Array] = field(default_factory=dict)


class _Entry(NamedTuple):
    turn: int
    arrival: int
    request: _Request
    place: int
    """Which of the request's inputs this is."""

    @property
    def model_input(self) -> ModelInput:
        return self.request.inputs[self.place]


class Batcher:
    """Gives every request an equal share of the tokens that are computed, by self-clocked fair queueing.

    An input's turn is the clock at its request's arrival, plus the request's tokens up to the end of that input. The
    lowest turn runs next, and sets the clock. So a short request overtakes a long one, which yet keeps advancing.
    """

    def __init__(self, encode: Encode, limits: BatchLimits) -> None:
        self._encode, self._limits = encode, limits
        self._queue: list[_Entry] = []
        self._clock, self._arrivals = 0, count()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None
        self._running: set[_Request] = set()
        self._interruption = Interruption()

    async def vectors(self, inputs: Sequence[ModelInput], pooling: str) -> list[Array]:
        """Cancelling this drops the inputs that wait, and ends a batch that no other request has a part in."""
        if not inputs:
            return []
        request, turn = _Request(inputs, pooling, asyncio.get_running_loop().create_future()), self._clock
        # Inputs of one length are computed faster together.
        for place in sorted(range(len(inputs)), key=lambda place: len(inputs[place].ids)):
            turn += len(inputs[place].ids)
            heapq.heappush(self._queue, _Entry(turn, next(self._arrivals), request, place))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            await request.finished
        except BaseException:
            self._drop(request)
            raise
        return [request.vectors[place] for place in range(len(inputs))]

    def _drop(self, request: _Request) -> None:
        self._queue = [entry for entry in self._queue if entry.request is not request]
        heapq.heapify(self._queue)
        if all(each.finished.done() for each in self._running):
            self._interruption.request()

    def _next_batch(self) -> list[_Entry]:
        batch = [heapq.heappop(self._queue)]
        tokens = len(batch[0].model_input.ids)
        while self._queue and len(batch) < self._limits.inputs:
            entry = self._queue[0]
            tokens += len(entry.model_input.ids)
            if tokens > self._limits.tokens or entry.request.pooling != batch[0].request.pooling:
                break
            batch.append(heapq.heappop(self._queue))
        self._clock = max(self._clock, batch[-1].turn)
        return batch

    async def _work(self) -> None:
        while self._queue:
            batch = self._next_batch()
            self._running, self._interruption = {entry.request for entry in batch}, Interruption()
            job = [entry.model_input for entry in batch], batch[0].request.pooling, self._interruption
            failure = None
            try:
                vectors = await asyncio.get_running_loop().run_in_executor(self._thread, self._encode, *job)
                for entry, vector in zip(batch, vectors, strict=True):
                    entry.request.vectors[entry.place] = vector
            except Exception as error:
                failure = error
            for request in self._running:
                if failure and not request.finished.done():
                    request.finished.set_exception(failure)
                elif len(request.vectors) == len(request.inputs) and not request.finished.done():
                    request.finished.set_result(None)
            self._running = set()
