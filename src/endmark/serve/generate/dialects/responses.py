"""OpenAI's Responses API, without its stored state."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Required

from typing_extensions import TypedDict

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.serve.generate.dialects.dialect import Block, Dialect, named_tool, tool_call, tool_fields
from endmark.serve.requests import Chat, ExtensibleBody, History, Items

# These fields concern OpenAI's own service, or mean something else in a chat request.
_IGNORED = ("include", "metadata", "store", "top_logprobs", "truncation", "service_tier", "n", "n_cmpl")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesPart(TypedDict, total=False):
    type: Required[str]
    text: str
    refusal: str
    image_url: str | None


class Item(TypedDict, total=False):
    type: str
    role: str
    content: str | Items[ResponsesPart] | None
    call_id: str
    name: str
    arguments: str
    output: str | Items[ResponsesPart]


class ResponsesTool(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: Json | None


class Text(TypedDict, total=False):
    format: Json | None


class Responses(ExtensibleBody):
    input: str | History[Item]
    instructions: str | None = None
    max_output_tokens: Any = None
    tools: Items[ResponsesTool] | None = None
    tool_choice: str | Json | None = None
    text: Text | None = None
    reasoning: Json | None = None

    def as_chat(self) -> Chat:
        for name in "previous_response_id", "conversation":
            if self.extra_fields.get(name):
                raise RequestError(
                    f"{name} is not supported, as nothing is stored; send the whole history as input", name
                )
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            _add_item(messages, item)
        fields = {name: value for name, value in self.extra_fields.items() if name not in _IGNORED}
        own = {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "response_format": self._response_format(),
        }
        stated = {name: value for name, value in own.items() if value is not None}
        return Chat.model_validate(fields | self._tool_fields() | stated)

    def _response_format(self) -> Json | None:
        wanted = (self.text or {}).get("format")
        if wanted and wanted.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": {name: wanted.get(name) for name in ("name", "schema")}}
        return wanted

    def _tool_fields(self) -> Json:
        """As in llama-server, the tools that OpenAI's service runs itself are left out."""
        functions = [
            {
                "name": tool.get("name"),
                "description": tool.get("description") or "",
                "parameters": tool.get("parameters") or {},
            }
            for tool in self.tools or ()
            if tool["type"] == "function"
        ]
        match self.tool_choice:
            case {"type": "allowed_tools", "tools": list(tools), **rest}:
                named = [named_tool(tool.get("name")) for tool in tools if isinstance(tool, dict)]
                allowed = {"mode": rest.get("mode", "auto"), "tools": named}
                return tool_fields(functions, {"type": "allowed_tools", "allowed_tools": allowed})
            case dict(choice):
                return tool_fields(functions, named_tool(choice.get("name")))
            case mode:
                return tool_fields(functions, mode or "auto")


def _add_item(messages: list[Json], item: Item) -> None:
    kind, content = item.get("type", "message"), item.get("content") or ""
    if kind == "message" and "role" not in item:
        raise RequestError("input has a message without a role", "input")
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _chat_parts(content)})
    elif kind == "message":
        turn = _assistants_turn(messages)
        turn["content"] = [*turn["content"], *_chat_parts(content)]
    elif kind == "function_call":
        call = tool_call(item.get("call_id", ""), item.get("name", ""), item.get("arguments", "{}"))
        _assistants_turn(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        output = item.get("output", "")
        result = output if isinstance(output, str) else _chat_parts(output)
        messages.append({"role": "tool", "tool_call_id": item.get("call_id", ""), "content": result})
    elif kind == "reasoning":
        if thought := "".join(part.get("text", "") for part in _chat_parts(content)):
            _assistants_turn(messages)["reasoning_content"] = thought
    else:
        raise RequestError(f"input has an item of the type {kind}, which is not supported", "input")


def _assistants_turn(messages: list[Json]) -> Json:
    """Returns the current assistant message. Consecutive reasoning, text and tool call items form one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _chat_parts(content: str | list[ResponsesPart]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_chat_part, content))


def _chat_part(part: ResponsesPart) -> Json:
    if part["type"] == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    if "text" not in part and "refusal" not in part:
        raise RequestError(f"input has a part of the type {part['type']} with neither text nor an image_url", "input")
    return {"type": "text", "text": part.get("text") or part.get("refusal", "")}


class ResponsesReply(Dialect):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._created = int(time.time())
        self._numbers = count()

    def document(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        return self._response("incomplete" if self.hit_token_limit else "completed") | {
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if self.hit_token_limit else None,
            "output": [self._item(block, is_done=True) for block in self.blocks],
            "usage": usage,
        }

    def opening(self) -> Iterator[Json]:
        for kind in "response.created", "response.in_progress":
            yield self._event(kind, response=self._response("in_progress"))

    def block_opening(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if block.kind == "text":
            yield self._about(block, "response.content_part.added", part=_part(block))

    def block_delta(self, block: Block, text: str) -> Json:
        return self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def block_closing(self, block: Block) -> Iterator[Json]:
        whole = {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        yield self._about(block, f"{_EVENTS[block.kind]}.done", **whole)
        if block.kind == "text":
            yield self._about(block, "response.content_part.done", part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block, is_done=True))

    def closing(self) -> Iterator[Json]:
        # llama-server's clients wait for this event even where the status is incomplete.
        yield self._event("response.completed", response=self.document(), timings=self.timings)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._id(block), output_index=block.index, **place, **fields)

    def _response(self, status: str) -> Json:
        identity = {"id": f"resp_{self.serial}", "object": "response", "created_at": self._created}
        return {**identity, "model": self.model, "status": status, "output": []}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.serial}{block.index}"

    def _item(self, block: Block, is_done: bool) -> Json:
        status = "incomplete" if self.hit_token_limit and block is self.blocks[-1] else "completed"
        item = {"id": self._id(block), "status": status if is_done else "in_progress"}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content, "encrypted_content": ""}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
