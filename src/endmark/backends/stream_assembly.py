"""Assembles a complete chat reply from the chunks of a stream."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from endmark.backends.client import Json
from endmark.backends.errors import EngineError

# About 200 MB of objects.
MAX_PROBABILITIES = 400_000
STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}
"""The request fields for a stream that has all of a reply."""


class ProbabilityBudget:
    """Limits the number of token probabilities that are held in memory for a reply that is not streamed."""

    def __init__(self) -> None:
        self._held = 0

    def spend(self, entries: list[Json]) -> None:
        self._held += sum(1 + len(entry.get("top_logprobs") or entry.get("top_probs") or ()) for entry in entries)
        if self._held > MAX_PROBABILITIES:
            raise EngineError(
                413,
                f"a reply that is not streamed may have at most {MAX_PROBABILITIES:,} probabilities; ask for a stream",
            )


async def assemble_reply(chunks: AsyncGenerator[Json, None], postprocess: Callable[[Json], Json]) -> Json:
    reply: Json = {}
    choices: dict[int, Json] = {}
    budget = ProbabilityBudget()
    async with aclosing(chunks):
        async for chunk in chunks:
            reply |= (chunk := postprocess(chunk))
            for part in chunk.get("choices") or ():
                start = {"index": part["index"], "message": {"role": "assistant", "content": ""}}
                choice = choices.setdefault(part["index"], start)
                choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
                choice |= {"stop_reason": part["stop_reason"]} if part.get("stop_reason") else {}
                if entries := (part.get("logprobs") or {}).get("content"):
                    budget.spend(entries)
                    choice.setdefault("logprobs", {"content": []})["content"] += entries
                _add(choice["message"], part.get("delta") or {})
    if not choices or not all(choice["finish_reason"] for choice in choices.values()):
        raise EngineError(502, "the engine closed its stream before the answer was finished")
    return reply | {"object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _add(message: Json, delta: Json) -> None:
    for name in ("content", "reasoning_content", "reasoning"):
        if delta.get(name):
            message[name] = message.get(name, "") + delta[name]
    for part in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        if part["index"] == len(calls):
            calls.append({"id": "", "type": "function", "function": {"name": "", "arguments": ""}})
        call, function = calls[part["index"]], part.get("function") or {}
        call["id"] = part.get("id") or call["id"]
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments") or ""
