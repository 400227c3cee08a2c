"""The sizes of the calls to an engine, which here works at a fixed speed on a clock of its own."""

import asyncio

import pytest

from endmark.backends.pacing import Pacing


class SteadyEngine:
    def __init__(self, tokens_per_second, follows_speed=True):
        self.now, self.speed = 0.0, tokens_per_second
        self.pacing = Pacing(follows_speed, clock=lambda: self.now)

    async def _call(self, lengths):
        self.now += sum(lengths) / self.speed
        return lengths

    def calls(self, lengths, *most_tokens):
        """Returns the tokens of each call."""
        groups = asyncio.run(self.pacing.in_calls(self._call, lengths, int, *most_tokens))
        assert [length for group in groups for length in group] == lengths
        return list(map(sum, groups))


@pytest.mark.parametrize(("speed", "tokens"), [(16, 512), (4096, 2048), (1 << 20, 32768)])
def test_calls_take_half_a_second_within_limits(speed, tokens):
    first, *others, _ = SteadyEngine(speed).calls([64] * 2048)
    assert (first, set(others)) == (512, {tokens})


def test_the_speed_is_kept_between_requests_and_a_tiny_one_does_not_change_it():
    engine = SteadyEngine(4096)
    engine.calls([64] * 8)
    engine.speed = 1
    engine.calls([3])
    assert engine.calls([64] * 32) == [2048]


def test_calls_shrink_when_the_engine_slows_down():
    engine = SteadyEngine(8192)
    engine.calls([64] * 8)
    engine.speed = 2048
    assert engine.calls([64] * 96) == [4096, 1024, 1024]


def test_a_long_input_stays_whole_and_a_caller_can_lower_the_limit():
    assert SteadyEngine(16).calls([9000, 1, 700, 2]) == [9000, 701, 2]
    assert SteadyEngine(1 << 20).calls([64] * 40, 1024) == [512, 1024, 1024]


def test_a_slow_upstream_keeps_large_calls():
    assert SteadyEngine(16, follows_speed=False).calls([64] * 1024) == [32768, 32768]
