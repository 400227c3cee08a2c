"""Formats the steps of a generation from token ids as OpenAI replies, or as llama-server's native ones."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from endmark.backends.client import Json
from endmark.backends.stream_assembly import ProbabilityBudget
from endmark.serve.generate.from_token_ids import Step

Steps = AsyncGenerator[tuple[int, Step], None]
"""Each step with the index of its choice."""


async def gathered(steps: Steps) -> list[Step]:
    """Merges the steps of each answer into one."""
    answers: dict[int, list[Step]] = {}
    budget = ProbabilityBudget()
    async with aclosing(steps):
        async for index, step in steps:
            budget.spend(step.probabilities)
            answers.setdefault(index, []).append(step if step.end else replace(step, report={}))
    return [
        replace(
            each[-1],
            text="".join(step.text for step in each),
            tokens=[token for step in each for token in step.tokens],
            probabilities=[entry for step in each for entry in step.probabilities],
        )
        for each in answers.values()
    ]


def _reported(step: Step, timings_per_token: bool) -> Json:
    """Returns the engine's progress and timing fields that belong in this step."""
    names = ("prompt_progress", "timings") if step.end or timings_per_token else ("prompt_progress",)
    return {name: step.report[name] for name in names if name in step.report}


@dataclass(frozen=True)
class OpenAiReply:
    is_chat: bool
    model: str
    prompt_tokens: int
    timings_per_token: bool
    serial: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    async def complete_reply(self, steps: Steps) -> Json:
        answers = await gathered(steps)
        choices = [self._choice(index, answer, "message") for index, answer in enumerate(answers)]
        usage = self._usage(sum(answer.count for answer in answers), answers[0])
        return self._envelope("chat.completion", choices) | usage | _reported(answers[-1], False)

    async def stream(self, steps: Steps, include_usage: bool) -> AsyncGenerator[Json, None]:
        counts: dict[int, int] = {}
        async with aclosing(steps):
            async for index, step in steps:
                is_first, counts[index] = index not in counts, step.count
                choice = self._choice(index, step, "delta")
                if self.is_chat and not is_first:
                    del choice["delta"]["role"]
                if is_first or step.text or step.probabilities or step.end or "prompt_progress" in step.report:
                    yield self._envelope("chat.completion.chunk", [choice]) | _reported(step, self.timings_per_token)
        if include_usage:
            usage = self._usage(sum(counts.values()), step)
            yield self._envelope("chat.completion.chunk", []) | usage | _reported(step, False)

    def _choice(self, index: int, step: Step, holder: str) -> Json:
        content = {holder: {"role": "assistant", "content": step.text}} if self.is_chat else {"text": step.text}
        return {
            "index": index,
            **content,
            "logprobs": {"content": step.probabilities} if step.probabilities else None,
            "finish_reason": step.end and ("length" if step.end == "limit" else "stop"),
            **({"stop_reason": step.stop_string} if step.stop_string else {}),
        }

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        prefix, kind = ("chatcmpl", chat_object) if self.is_chat else ("cmpl", "text_completion")
        identity = {"id": f"{prefix}-{self.serial}", "object": kind, "created": self.created}
        return {**identity, "model": self.model, "choices": choices}

    def _usage(self, generated: int, last: Step) -> Json:
        prompt = self.prompt_tokens or last.report.get("tokens_evaluated", 0)
        # A resumed generation also counts its own earlier tokens as cached.
        cached = max(0, min(last.report.get("timings", {}).get("cache_n", 0), prompt - 1))
        counts = {"prompt_tokens": prompt, "completion_tokens": generated}
        details = {"total_tokens": prompt + generated, "prompt_tokens_details": {"cached_tokens": cached}}
        return {"usage": counts | details}


@dataclass(frozen=True)
class NativeReply:
    model: str
    prompt_lengths: list[int]
    """By the index of the choice; 0 if only the engine knows the length."""
    asked: Json
    """The request's extra fields."""

    async def complete_reply(self, steps: Steps) -> Any:
        with_tokens = bool(self.asked.get("return_tokens"))
        answers = [self._event(*entry, with_tokens) for entry in enumerate(await gathered(steps))]
        return answers if len(answers) > 1 else answers[0]

    async def stream(self, steps: Steps, _include_usage: bool) -> AsyncGenerator[Json, None]:
        async with aclosing(steps):
            async for index, step in steps:
                yield self._event(index, step, with_tokens=True)

    def _event(self, index: int, step: Step, with_tokens: bool) -> Json:
        event: Json = {
            "index": index,
            "content": step.text,
            "tokens": step.tokens if with_tokens else [],
            "stop": step.end is not None,
            "tokens_predicted": step.count,
            "tokens_evaluated": self.prompt_lengths[index] or step.report.get("tokens_evaluated", 0),
        }
        if step.probabilities:
            event["completion_probabilities"] = step.probabilities
        if not step.end:
            return event | _reported(step, bool(self.asked.get("timings_per_token")))
        closing = {name: value for name, value in step.report.items() if name != "completion_probabilities"}
        ending = {"model": self.model, "stop_type": step.end, "stopping_word": step.stop_string}
        return _selected({"truncated": False} | closing | event | ending, self.asked.get("response_fields"))


def _selected(reply: Json, paths: Any) -> Json:
    """`response_fields` names what to keep, as `content` or `timings/prompt_n`."""
    if not paths or not isinstance(paths, list):
        return reply
    selected = {}
    for path in map(str, paths):
        value: Any = reply
        with suppress(KeyError, TypeError):
            for name in path.split("/"):
                value = value[name]
            selected[path] = value
    return selected


Reply = OpenAiReply | NativeReply
