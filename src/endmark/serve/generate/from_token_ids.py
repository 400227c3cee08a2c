"""Generates from token ids with llama-server's `/completion`, which may take several requests for one answer."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from endmark.backends.client import Json
from endmark.backends.errors import EngineError
from endmark.serve.encoding import PromptEncoder
from endmark.serve.escaping import Unescaper
from endmark.serve.generate.plan import Sampling, with_bans
from endmark.serve.generate.stop_strings import StopStrings
from endmark.serve.served_model import ServedModel

# A token can end inside a character, and the engine reports only whole ones.
_LONGEST_CHARACTER = 4


@dataclass
class Step:
    """One increment of an answer. The last step says why generation ended."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    probabilities: list[Json] = field(default_factory=list)
    count: int = 0
    """The number of tokens so far, including a stop token."""
    end: Literal["eos", "word", "limit"] | None = None
    stop_string: str = ""
    report: Json = field(default_factory=dict)
    """The engine's latest event, with its `timings`. In the last step it is the final event, if the engine sent one."""


class TokenGeneration:
    """Generates one answer.

    A new engine request starts when `min_tokens` is reached, and after a harmful stop token.
    """

    def __init__(self, encoder: PromptEncoder, served: ServedModel, sampling: Sampling, prompt: list[int]) -> None:
        """`prompt` is empty if the engine builds the prompt from `sampling.options`, as for /infill."""
        self._engine = served.engine
        self._encoder = encoder
        self._served = served
        self._sampling = sampling
        self._ids = list(prompt)
        self._has_own_prompt = bool(prompt)
        self._count = 0
        self._matcher = StopStrings(sampling.stop_strings)
        self._unescaper = sampling.escape and Unescaper(sampling.escape)
        remaining = served.engine.info.context - len(prompt)
        self._limit = remaining if sampling.limit is None else min(remaining, sampling.limit)
        self._last = Step()

    async def steps(self) -> AsyncGenerator[Step, None]:
        async with self._engine.slot:
            if self._limit == 0:  # Editors request zero tokens to get a prompt cached.
                self._last.report = await self._engine.client.call(self._sampling.route, self._body(0))
            while not self._last.end and self._count < self._limit:
                async with aclosing(self._one_request()) as steps:
                    async for step in steps:
                        yield step
        self._last.end = self._last.end or "limit"
        held = self._unescaper.flush() if self._unescaper and not self._matcher.matched else ""
        self._last.text, self._last.count = self._matcher.flush() + held, self._count
        yield self._last

    def _body(self, count: int) -> Json:
        prompt = {"prompt": self._ids} if self._has_own_prompt else {}
        return self._sampling.options | prompt | {"n_predict": count, "ignore_eos": False}

    async def _one_request(self) -> AsyncGenerator[Step, None]:
        sampling, served, before = self._sampling, self._served, self._count
        below_min_tokens = before < sampling.min_tokens
        wanted = min(self._limit, sampling.min_tokens + _LONGEST_CHARACTER) if below_min_tokens else self._limit
        # /infill reserves n_predict tokens of the context, at the expense of the extra files.
        is_open_ended = not self._has_own_prompt and sampling.limit is None
        body = self._body(-1 if is_open_ended else wanted - before) | {
            "stream": True,
            "return_tokens": True,
            "timings_per_token": True,
            "logit_bias": with_bans(
                sampling.biases, sampling.bans | (sampling.stop_ids if below_min_tokens else set())
            ),
        }
        token = None
        async with aclosing(self._engine.client.events(sampling.route, body)) as events:
            async for event in events:
                gained = before + event["tokens_predicted"] - self._count
                self._count += gained
                self._last.report = event
                if event["stop"]:
                    self._finish(event, token, resumes=below_min_tokens and self._count == wanted)
                    return
                if not event["tokens"] or gained <= 0:
                    if "prompt_progress" in event and not before:
                        yield Step(report=event)
                    continue
                token = event["tokens"][-1]
                yield await self._step(event, token, gained)
                # On its own stop tokens and at the limit, the engine finishes by itself and sends a final event.
                is_over = token in served.applied.stop or self._count == self._limit
                if not is_over and (self._last.end or (below_min_tokens and self._count >= sampling.min_tokens)):
                    return
        raise EngineError(502, "the engine closed its stream before the answer was finished")

    def _finish(self, event: Json, token: int | None, resumes: bool) -> None:
        if self._last.end or resumes:
            return
        if event["stop_type"] != "eos":
            self._last.end = "limit"
        elif token not in self._served.harmful_stops or not self._sampling.can_resume:
            self._last.end = "eos"

    async def _step(self, event: Json, token: int, gained: int) -> Step:
        served, text, hidden = self._served, event["content"], ""
        own = served.vocabulary.text(token) if token in served.vocabulary else ""
        if token in self._sampling.stop_ids:
            self._last.end = "eos"
            # A stop string may end with this token.
            return Step(self._matcher.feed(own, visible=False), [token], [], self._count, report=event)
        if token in served.harmful_stops:
            text = text or own
        elif own in served.special_tokens.ids and (served.prints_special or not text.endswith(own)):
            text, hidden = text.removesuffix(own), own
        # The engine reports no id for a token that ends inside a UTF-8 character, so the text is tokenized again.
        tokens = [token] if gained == 1 else (await self._encoder.literal([text]))[0] + ([token] if hidden else [])
        self._ids += tokens
        shown = self._matcher.feed(self._unescaper.feed(text) if self._unescaper else text)
        shown += self._matcher.feed(hidden, visible=False) if hidden and not self._matcher.matched else ""
        if self._matcher.matched:
            self._last.end, self._last.stop_string = "word", self._matcher.matched
        return Step(shown, tokens, event.get("completion_probabilities") or [], self._count, report=event)
