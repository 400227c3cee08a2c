"""How the inputs of concurrent requests share batches, with an encoder that only takes notes."""

import asyncio
import threading

import numpy as np
import pytest

from endmark.backends.errors import EngineError
from endmark.backends.onnx_runtime.batching import Batcher, BatchLimits
from endmark.backends.retrieval import ModelInput
from endmark.serve.retrieve.admission import Admission

FAILS = -1


class Encoder:
    """An input's vector is its first id and its length. The first batch lasts until `release`."""

    def __init__(self, tokens=100, inputs=8):
        self.batches, self.interruptions, self._released = [], [], threading.Event()
        self.batcher, self.release = Batcher(self._encode, BatchLimits(tokens, inputs)), self._released.set

    def _encode(self, inputs, _, interruption):
        self.interruptions.append(interruption)
        self.batches.append(batch := [(each.ids[0], len(each.ids)) for each in inputs])
        assert self._released.wait(30)
        if batch[0][0] == FAILS:
            raise EngineError(502, "failed")
        return list(np.array(batch))

    async def submit(self, name, lengths):
        """Returns once the request is queued, and some batch is running."""
        task = asyncio.create_task(self.batcher.vectors([ModelInput([name] * length) for length in lengths], "mean"))
        await asyncio.sleep(0)
        while not self.batches:
            await asyncio.sleep(0.001)
        return task

    def batches_with(self, name):
        return [number for number, batch in enumerate(self.batches) if name in dict(batch)]


def test_each_request_gets_its_own_vectors_in_order_from_batches_within_the_limits():
    async def scenario():
        random, encoder = np.random.default_rng(0), Encoder()
        lengths = [random.integers(1, most, size=30).tolist() for most in (5, 40, 150)]
        tasks = [await encoder.submit(name, each) for name, each in enumerate(lengths)]
        encoder.release()
        for name, vectors in enumerate(await asyncio.gather(*tasks)):
            assert np.array(vectors).tolist() == [[name, length] for length in lengths[name]]
        assert all(len(batch) == 1 or sum(length for _, length in batch) <= 100 for batch in encoder.batches)
        assert max(map(len, encoder.batches)) == 8

    asyncio.run(scenario())


def test_short_requests_share_a_batch_and_overtake_many_long_ones():
    async def scenario():
        encoder = Encoder()
        tasks = [await encoder.submit(name, [50] * 20) for name in range(10)]
        tasks += [await encoder.submit(name, [10]) for name in (98, 99)]
        encoder.release()
        await asyncio.gather(*tasks)
        assert encoder.batches_with(98) == encoder.batches_with(99) == [1]

    asyncio.run(scenario())


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    async def scenario():
        encoder = Encoder()
        long = await encoder.submit(0, [90] * 5)
        encoder.release()
        for _ in range(12):
            await asyncio.gather(*[await encoder.submit(1, [50]) for _ in range(6)])
        assert long.done()

    asyncio.run(scenario())


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_cancelled_request_costs_nothing_more(is_shared):
    async def scenario():
        encoder = Encoder()
        inputs = [ModelInput([1] * 10)]
        other = asyncio.create_task(encoder.batcher.vectors(inputs, "mean")) if is_shared else None
        cancelled = await encoder.submit(0, [40] * 50)
        other = other or await encoder.submit(1, [10])
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert encoder.interruptions[0].run_options.terminate != is_shared
        encoder.release()
        assert np.array(await other).tolist() == [[1, 10]]
        await (await encoder.submit(2, [100] * 3))
        assert encoder.batches_with(0) == [0]

    asyncio.run(scenario())


def test_a_failed_batch_ends_only_its_own_requests():
    async def scenario():
        encoder = Encoder()
        failing, other = await encoder.submit(FAILS, [100] * 9), await encoder.submit(1, [100] * 9)
        encoder.release()
        assert len(await other) == 9
        assert isinstance(failing.exception(), EngineError) and len(encoder.batches_with(FAILS)) < 3

    asyncio.run(scenario())


def test_huge_requests_wait_for_each_other_and_keep_no_smaller_one_waiting():
    async def scenario():
        admission = Admission(512)
        for _ in range(2):
            await admission.turn([10_000] * 2048).acquire()
        assert admission.turn([600] * 2000).locked()
        assert not any(admission.turn([600] * count).locked() for count in (1, 32, 1000))

    asyncio.run(scenario())
