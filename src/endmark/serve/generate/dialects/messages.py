"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Required

import orjson
from typing_extensions import TypedDict

from endmark.backends.client import Json
from endmark.serve.generate.dialects.dialect import Block, Dialect, named_tool, tool_call, tool_fields
from endmark.serve.requests import Chat, ExtensibleBody, History, Items

# Claude Code starts each prompt with a hash that changes with every request, which would defeat the prompt cache.
_REQUEST_HASH = re.compile(r"\A(x-anthropic-billing-header:.{0,200}?cch=)\w{5};")
_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MediaSource(TypedDict, total=False):
    type: str
    media_type: str
    data: str
    url: str


class MessagesPart(TypedDict, total=False):
    type: Required[str]
    text: str
    source: MediaSource | str


class Content(MessagesPart, total=False):
    thinking: str
    id: str
    name: str
    input: Any
    tool_use_id: str
    content: str | Items[MessagesPart] | MessagesPart | None


class Message(TypedDict):
    role: str
    content: str | Items[Content]


class MessagesTool(TypedDict, total=False):
    name: Required[str]
    description: str | None
    input_schema: Json


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


class OutputConfig(TypedDict, total=False):
    format: Json | None


class Messages(ExtensibleBody):
    messages: History[Message]
    system: str | Items[MessagesPart] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: Items[str] | None = None
    thinking: Json | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    metadata: Any = None

    def as_chat(self) -> Chat:
        messages = [] if self.system is None else [{"role": "system", "content": _system_text(self.system)}]
        messages += [entry for message in self.messages for entry in _chat_messages(message)]
        fields = self.extra_fields | self._tool_fields() | {"messages": messages, "n": None, "n_cmpl": None}
        if self.stop_sequences:
            fields["stop"] = self.stop_sequences
        if output := (self.output_config or {}).get("format") or self.output_format:
            schema = {"name": "output", "schema": output.get("schema")}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        thinking = self.thinking or {}
        if thinking.get("type") == "disabled":
            fields.setdefault("chat_template_kwargs", {"enable_thinking": False})
        elif "budget_tokens" in thinking:
            fields["thinking_budget_tokens"] = thinking["budget_tokens"]
        return Chat.model_validate(fields)

    def _tool_fields(self) -> Json:
        functions = [
            {
                "name": tool["name"],
                "description": tool.get("description") or "",
                "parameters": tool.get("input_schema", {}),
            }
            for tool in self.tools or ()
        ]
        choice = self.tool_choice or ToolChoice(type="auto")
        fields = tool_fields(functions, named_tool(choice["name"]) if "name" in choice else _CHOICES[choice["type"]])
        return fields | ({"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {})


def _system_text(system: str | list[MessagesPart]) -> str:
    text = system if isinstance(system, str) else "".join(part.get("text", "") for part in system)
    return _REQUEST_HASH.sub(r"\1fffff;", text)


def _chat_messages(message: Message) -> Iterator[Json]:
    """Tool results become separate messages, which must directly follow the tool calls."""
    blocks = message["content"]
    if isinstance(blocks, str):
        yield dict(message)
        return
    for block in blocks:
        if block["type"] == "tool_result":
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": _result(block)}
    calls = [
        tool_call(block.get("id", ""), block.get("name", ""), json.dumps(block.get("input", {}), ensure_ascii=False))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    reasoning = "".join(block.get("thinking", "") for block in blocks)
    filled = {"content": _chat_parts(blocks), "tool_calls": calls, "reasoning_content": reasoning}
    if any(filled.values()):
        yield {"role": message["role"], "content": ""} | {name: value for name, value in filled.items() if value}


def _result(block: Content) -> str | list[Json]:
    content = block.get("content") or ""
    if isinstance(content, str):
        return content
    parts = _chat_parts(content if isinstance(content, list) else [content])
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _chat_parts(blocks: Sequence[MessagesPart]) -> list[Json]:
    """As in llama-server, blocks that only Anthropic's own service can read are left out."""
    parts: list[Json] = []
    for block in blocks:
        source = given if isinstance(given := block.get("source"), dict) else MediaSource()
        if block["type"] == "text":
            parts.append({"type": "text", "text": block.get("text", "")})
        elif block["type"] == "document" and source.get("type") == "text":
            parts.append({"type": "text", "text": source.get("data", "")})
        elif block["type"] == "image":
            url = source.get("url") or f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


class MessagesReply(Dialect):
    names_stop_string = True
    needs_early_usage = True

    def document(self) -> Json:
        return self._message([_content(block) for block in self.blocks]) | self._ending()

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([]) | {"stop_reason": None, "stop_sequence": None}}

    def block_opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def block_delta(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def block_closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": f"msg_{self.serial}", "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        if self.hit_token_limit:
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.generated_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = orjson.loads(block.text)
    except ValueError:  # The arguments have not arrived yet, or were truncated.
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
