"""The base for other chat APIs, which represent a reply as a sequence of reasoning, text and tool call blocks."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import ClassVar, Literal

import orjson

from endmark.backends.client import Json
from endmark.backends.errors import EngineError

Role = Literal["system", "developer", "user", "assistant", "tool"]
"""A chat template may silently leave out a message of any other."""
BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    text: str = ""
    """For a call, its arguments."""
    name: str = ""
    call_id: str = ""


def tool_fields(functions: list[Json], choice: str | Json) -> Json:
    if not functions and choice in ("auto", "none"):
        return {}
    return {"tools": [{"type": "function", "function": function} for function in functions], "tool_choice": choice}


def named_tool(name: object) -> Json:
    return {"type": "function", "function": {"name": name}}


def arguments_of(block: Block) -> Json:
    """Empty if they have not arrived yet, or were truncated."""
    try:
        arguments = orjson.loads(block.text)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Dialect(ABC):
    """Converts one reply from chat completion chunks. A subclass supplies its API's events."""

    names_stop_string: ClassVar[bool] = False
    needs_early_usage: ClassVar[bool] = False
    """Whether its first event reports the prompt's token count."""

    def __init__(self, model: str) -> None:
        self.model, self.serial = model, secrets.token_hex(12)
        self.reasoning_tokens = 0
        """Unless the engine counts them, the number of chunks with reasoning, which mostly have one token each."""
        self.blocks: list[Block] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.hit_token_limit = False
        self.stop_string: str | None = None
        self.timings: Json | None = None
        self._calls: dict[int, Block] = {}

    @abstractmethod
    def document(self) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def block_opening(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def block_delta(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def block_closing(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, error: EngineError) -> Iterator[Json]:
        """The events that end a stream which has begun."""

    def refuses_in_a_stream(self, error: EngineError) -> bool:
        """Whether its clients expect this error as the events of `failure`, and not as an HTTP status."""
        return False

    async def complete_reply(self, chunks: AsyncGenerator[Json, None]) -> Json:
        async with aclosing(self.stream(chunks)) as events:
            async for _ in events:
                pass
        return self.document()

    async def stream(self, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        async with aclosing(chunks):
            async for chunk in chunks:
                self._note_usage(chunk)
                for choice in chunk.get("choices") or ():
                    for event in self._events_for(choice):
                        yield event
        for event in (*self._before_next_block(), *self.closing()):
            yield event

    def _note_usage(self, chunk: Json) -> None:
        self.timings = chunk.get("timings") or self.timings
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.generated_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            counted = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            self.reasoning_tokens = counted or self.reasoning_tokens
        elif self.timings and not self.prompt_tokens:
            self.cached_tokens = self.timings.get("cache_n", 0)
            self.prompt_tokens = self.cached_tokens + self.timings["prompt_n"]

    def _events_for(self, choice: Json) -> Iterator[Json]:
        delta = choice.get("delta") or {}
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self.reasoning_tokens += 1
            yield from self._add_text("reasoning", reasoning)
        if delta.get("content"):
            yield from self._add_text("text", delta["content"])
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            if call["index"] not in self._calls:
                call_id = call.get("id") or f"call_{secrets.token_hex(12)}"
                self._calls[call["index"]] = Block("call", len(self.blocks), "", function.get("name", ""), call_id)
                yield from self._open(self._calls[call["index"]])
            if function.get("arguments"):
                yield from self._extend(self._calls[call["index"]], function["arguments"])
        if choice.get("finish_reason"):
            self.hit_token_limit = choice["finish_reason"] == "length"
            self.stop_string = reason if isinstance(reason := choice.get("stop_reason"), str) else None

    def _add_text(self, kind: BlockKind, text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        yield from self._extend(self.blocks[-1], text)

    def _before_next_block(self) -> Iterator[Json]:
        """Yields the previous block's closing events, or the reply's opening events if there is no block yet."""
        return self.block_closing(self.blocks[-1]) if self.blocks else self.opening()

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._before_next_block()
        self.blocks.append(block)
        yield from self.block_opening(block)

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        block.text += text
        return self.block_delta(block, text)
