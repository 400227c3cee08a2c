"""The requests of Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field
from typing_extensions import TypedDict

from endmark.backends.client import Json
from endmark.serve.generate.dialects.content_blocks import chat_parts, left_out
from endmark.serve.generate.dialects.dialect import Role, named_tool, tool_call, tool_fields
from endmark.serve.requests import Chat, ExtensibleBody, History, Items

# Claude Code starts each prompt with a hash that changes with every request, which would defeat the prompt cache.
_REQUEST_HASH = re.compile(r"\A(x-anthropic-billing-header:.{0,200}?cch=)\w{5};")
_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class MessagesPart(TypedDict, total=False):
    type: Required[str]
    text: str
    source: Json | str
    title: str | None
    context: str | None
    tool_name: str
    content: Any


class Content(MessagesPart, total=False):
    thinking: str
    id: str
    name: str
    input: Any
    tool_use_id: str


class OutputConfig(TypedDict, total=False):
    format: Json | None
    effort: Annotated[str, Field(max_length=32)] | None


class Message(TypedDict):
    role: Role
    content: str | Items[Content]
    output_config: NotRequired[OutputConfig | None]


class MessagesTool(TypedDict, total=False):
    name: Required[str]
    description: str | None
    input_schema: Json


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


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

    @property
    def effort(self) -> str | None:
        """A message's own setting holds from there on."""
        configs = (self.output_config, *(message.get("output_config") for message in self.messages))
        return next(filter(None, (config.get("effort") for config in reversed(configs) if config)), None)

    def as_chat(self, takes_images: bool = True, takes_effort: bool = True) -> Chat:
        messages = [] if self.system is None else [{"role": "system", "content": _system_text(self.system)}]
        messages += [entry for message in self.messages for entry in _chat_messages(message, takes_images)]
        fields = self.extra_fields | self._tool_fields() | {"messages": messages, "n": None, "n_cmpl": None}
        if self.stop_sequences:
            fields["stop"] = self.stop_sequences
        if output := (self.output_config or {}).get("format") or self.output_format:
            schema = {"name": "output", "schema": output.get("schema")}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self.effort and takes_effort:
            fields.setdefault("reasoning_effort", self.effort)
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
    text = system if isinstance(system, str) else "".join(part["text"] for part in chat_parts(system, False))
    return _REQUEST_HASH.sub(r"\1fffff;", text)


def _chat_messages(message: Message, takes_images: bool) -> Iterator[Json]:
    """Tool results become separate messages, which must directly follow the tool calls."""
    blocks = message["content"]
    if isinstance(blocks, str):
        yield {"role": message["role"], "content": blocks}
        return
    calls, reasoning, said = [], "", []
    for block in blocks:
        match block["type"]:
            case "tool_result":
                result = _result(block, takes_images)
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": result}
            case "tool_use":
                arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
                calls.append(tool_call(block.get("id", ""), block.get("name", ""), arguments))
            case "thinking" | "redacted_thinking":
                reasoning += block.get("thinking", left_out("Encrypted reasoning"))
            case _:
                said.append(block)
    filled = {"content": chat_parts(said, takes_images), "tool_calls": calls, "reasoning_content": reasoning}
    if said or any(filled.values()):
        yield {"role": message["role"], "content": ""} | {name: value for name, value in filled.items() if value}


def _result(block: Content, takes_images: bool) -> str | list[Json]:
    parts = chat_parts(block.get("content"), takes_images)
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
