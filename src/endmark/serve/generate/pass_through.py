"""Generates with the engine's own OpenAI route, and removes our escapes and special tokens from the reply."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from endmark.backends.client import Json
from endmark.backends.errors import EngineError, RequestError
from endmark.backends.stream_assembly import STREAMED, assemble_reply
from endmark.serve.escaping import Unescaper
from endmark.serve.generate.plan import PassThrough
from endmark.serve.generate.stop_strings import stop_answers, stop_streamed_answers
from endmark.serve.served_model import ServedModel

_TEXTS = ("reasoning_content", "reasoning", "content")


class PassThroughRequest:
    """One request to the engine's route."""

    def __init__(
        self, served: ServedModel, path: str, plan: PassThrough, if_no_call: RequestError | None = None
    ) -> None:
        """`if_no_call` is raised for an answer that ends without a tool call."""
        self._engine, self._served = served.engine, served
        self._path, self._plan, self._if_no_call = path, plan, if_no_call
        self._unescapers: dict[int, dict[str | int, Unescaper]] = {}
        """By the choice's index, and then by the name of a text field or the index of a tool call."""
        self._with_a_call: set[int] = set()

    async def reply(self) -> Any:
        body, stops = self._plan.body, self._plan.answer_stops
        if body.get("stream"):
            return self._answers(body)
        if stops and self._engine.can_stream_whole_reply(body):
            return await assemble_reply(self._answers(body | STREAMED), dict)
        async with self._engine.slot:
            reply = await self._engine.complete_reply(self._path, body, self._postprocess)
        return stop_answers(reply, stops) if stops else reply

    def _answers(self, body: Json) -> AsyncGenerator[Json, None]:
        if not self._plan.answer_stops:
            return self._stream(body)
        chunks = self._stream(body | self._engine.running_usage_fields)
        return stop_streamed_answers(chunks, self._plan.answer_stops, body)

    async def _stream(self, body: Json) -> AsyncGenerator[Json, None]:
        is_finished: dict[int, bool] = {}
        async with self._engine.slot, aclosing(self._engine.stream(self._path, body)) as events:
            async for event in events:
                for choice in event.get("choices") or ():
                    is_finished[choice["index"]] = is_finished.get(choice["index"]) or bool(choice.get("finish_reason"))
                yield self._postprocess(event)
        if not is_finished or not all(is_finished.values()):
            raise EngineError(502, "the engine closed its stream before the answer was finished")

    def _postprocess(self, reply: Json) -> Json:
        """Cleans up a chunk or a complete reply, and gives it our name for the model."""
        for choice in reply.get("choices") or ():
            message = choice.get("message") or choice.get("delta") or {}
            if self._served.prints_special:
                message |= {
                    name: self._served.special_tokens.removed(message[name]) for name in _TEXTS if message.get(name)
                }
            if self._plan.escape:
                self._unescape(choice, message)
            if message.get("tool_calls"):
                self._with_a_call.add(choice["index"])
            if self._if_no_call and choice.get("finish_reason") == "stop" and choice["index"] not in self._with_a_call:
                raise self._if_no_call
        return reply | {"model": self._served.name}

    def _unescape(self, choice: Json, message: Json) -> None:
        assert self._plan.escape is not None
        unescapers = self._unescapers.setdefault(choice["index"], {})
        places: dict[str | int, tuple[Json, str]] = {name: (message, name) for name in _TEXTS if message.get(name)}
        for position, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or {}
            if function.get("name"):
                function["name"] = self._plan.escape.complete.sub(r"\1", function["name"])
            if function.get("arguments"):
                places[call.get("index", position)] = function, "arguments"
        for key, (holder, name) in places.items():
            holder[name] = unescapers.setdefault(key, Unescaper(self._plan.escape)).feed(holder[name])
        if not choice.get("finish_reason"):
            return
        # Release text that was held back because it looked like the start of an escape.
        for key, held in ((key, unescaper.flush()) for key, unescaper in unescapers.items()):
            if held and key in places:
                holder, name = places[key]
                holder[name] += held
            elif held and isinstance(key, str):
                choice["delta"] = message = message | {key: held}
            elif held:
                calls = [*(message.get("tool_calls") or ()), {"index": key, "function": {"arguments": held}}]
                choice["delta"] = message = message | {"tool_calls": calls}
