"""The requests of OpenAI's Responses API, without its stored state."""

import json
from functools import cached_property
from typing import Any, Required

from typing_extensions import TypedDict

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.serve.generate.dialects.dialect import Role, tool_call
from endmark.serve.generate.dialects.responses_tools import CUSTOM_INPUT, Functions, ResponsesTool
from endmark.serve.requests import Chat, ExtensibleBody, History, Items

# These fields concern OpenAI's own service, or mean something else in a chat request.
_IGNORED = ("include", "metadata", "store", "top_logprobs", "truncation", "service_tier", "n", "n_cmpl")


class ResponsesPart(TypedDict, total=False):
    type: Required[str]
    text: str
    refusal: str
    image_url: str | None


class Item(TypedDict, total=False):
    type: str
    id: str | None
    role: Role
    content: str | Items[ResponsesPart] | None
    call_id: str
    name: str
    namespace: str | None
    arguments: str
    input: str
    output: str | Items[ResponsesPart]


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

    @cached_property
    def functions(self) -> Functions:
        return Functions(self.tools or [])

    def as_chat(self) -> Chat:
        for name in "previous_response_id", "conversation":
            if self.extra_fields.get(name):
                raise RequestError(
                    f"{name} is not supported, as nothing is stored; send the whole history as input", name
                )
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            _add_item(messages, item, self.functions)
        if not messages:
            raise RequestError("input has no message", "input")
        fields = {name: value for name, value in self.extra_fields.items() if name not in _IGNORED}
        own = {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "response_format": self._response_format(),
        }
        stated = {name: value for name, value in own.items() if value is not None}
        return Chat.model_validate(fields | self.functions.chat_fields(self.tool_choice) | stated)

    def _response_format(self) -> Json | None:
        wanted = (self.text or {}).get("format")
        if wanted and wanted.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": {name: wanted.get(name) for name in ("name", "schema")}}
        return wanted


def _add_item(messages: list[Json], item: Item, functions: Functions) -> None:
    kind, content = item.get("type", "message"), item.get("content") or ""
    # The type of a reference may be left out.
    if kind == "item_reference" or item.keys() == {"id"}:
        cause = "input has an item_reference, but nothing is stored"
        raise RequestError(f"{cause}; send `store: false`, so that the client sends the items themselves", "input")
    if kind == "message" and "role" not in item:
        raise RequestError("input has a message without a role", "input")
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _chat_parts(content)})
    elif kind == "message":
        turn = _assistants_turn(messages)
        turn["content"] = [*turn["content"], *_chat_parts(content)]
    elif kind in ("function_call", "custom_tool_call"):
        name, arguments = functions.name_of(item.get("namespace"), item.get("name", "")), item.get("arguments", "{}")
        if kind == "custom_tool_call":
            arguments = json.dumps({CUSTOM_INPUT: item.get("input", "")}, ensure_ascii=False)
        turn = _assistants_turn(messages)
        turn.setdefault("tool_calls", []).append(tool_call(item.get("call_id", ""), name, arguments))
    elif kind in ("function_call_output", "custom_tool_call_output"):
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
