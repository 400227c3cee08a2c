"""Matches stop strings: in any generated text, and in the answers of a reasoning model."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import compress

from endmark.backends.client import Json


class StopStrings:
    """Matches stop strings in streamed text, across token boundaries. It returns only text that is certain to precede a
    match.

    A special token's text takes part in matching, but is never returned.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self._visible: list[bool] = []
        self.matched: str | None = None

    def feed(self, text: str, visible: bool = True) -> str:
        self._held += text
        self._visible += [visible] * len(text)
        found = [(start, string) for string in self._strings if (start := self._held.find(string)) >= 0]
        if found:
            start, self.matched = min(found)
            shown = self._release(start)
            self._held, self._visible = "", []
            return shown
        starts = range(len(self._held))
        could_match = (at for at in starts if any(string.startswith(self._held[at:]) for string in self._strings))
        return self._release(next(could_match, len(self._held)))

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, length: int) -> str:
        shown = "".join(compress(self._held[:length], self._visible))
        self._held, self._visible = self._held[length:], self._visible[length:]
        return shown


class _Answer:
    """One choice of a chat reply."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._matcher = StopStrings(strings)
        self._follows_reasoning = False
        self.is_finished = False
        self.tokens = 0

    @property
    def is_stopped(self) -> bool:
        return self._matcher.matched is not None

    def apply_to(self, choice: Json) -> None:
        """Takes the choice of a chunk or of a complete reply, and ends it at a stop string."""
        holder = "message" if "message" in choice else "delta"
        message = choice[holder] = choice.get(holder) or {}
        self._follows_reasoning |= bool(message.get("reasoning_content") or message.get("reasoning"))
        text = message.get("content") or ""
        # The blank line after the reasoning is no part of the answer, though some engines send it.
        answer = text.lstrip() if self._follows_reasoning else text
        self._follows_reasoning &= not answer
        shown = text.removesuffix(answer) + self._matcher.feed(answer)
        if self.is_stopped:
            message.pop("tool_calls", None)
            choice |= {"finish_reason": "stop", "stop_reason": self._matcher.matched}
        elif choice.get("finish_reason") or message.get("tool_calls"):
            shown += self._matcher.flush()
        if shown != text:
            message["content"] = shown
        self.is_finished = bool(choice.get("finish_reason"))


def stop_answers(reply: Json, strings: Sequence[str]) -> Json:
    for choice in reply.get("choices") or ():
        _Answer(strings).apply_to(choice)
    return reply


async def stop_streamed_answers(
    chunks: AsyncGenerator[Json, None], strings: Sequence[str], asked: Json
) -> AsyncGenerator[Json, None]:
    """Ends each choice at a stop string in its content, and closes `chunks` once every choice has ended.

    Each chunk must have the token counts so far, as the engine may never get to send the final ones. `asked` is the
    request as it was before it asked for those.
    """
    answers: dict[int, _Answer] = defaultdict(lambda: _Answer(strings))
    options, usage = asked.get("stream_options") or {}, None
    async with aclosing(chunks):
        async for chunk in chunks:
            given = chunk.get("choices") or []
            choices = [choice for choice in given if not answers[choice["index"]].is_stopped]
            usage = _running_usage(chunk) or usage
            for choice in choices:
                answers[choice["index"]].apply_to(choice)
                answers[choice["index"]].tokens = usage["completion_tokens"] if usage else 0
            is_last = len(answers) == asked.get("n", 1) and all(each.is_finished for each in answers.values())
            is_cut_short = is_last and any(each.is_stopped for each in answers.values())
            if choices and not (is_last or asked.get("timings_per_token")):
                chunk.pop("timings", None)
            if choices and not options.get("continuous_usage_stats"):
                chunk.pop("usage", None)
            if choices or (not given and options.get("include_usage")):
                yield chunk | {"choices": choices}
            if is_cut_short:
                if usage and options.get("include_usage"):
                    generated = sum(each.tokens for each in answers.values())
                    total = {"completion_tokens": generated, "total_tokens": usage["prompt_tokens"] + generated}
                    yield chunk | {"choices": [], "usage": usage | total}
                return


def _running_usage(chunk: Json) -> Json | None:
    if timings := chunk.get("timings"):
        cached = timings.get("cache_n", 0)
        counts = {"prompt_tokens": cached + timings["prompt_n"], "completion_tokens": timings["predicted_n"]}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
    return chunk.get("usage")
