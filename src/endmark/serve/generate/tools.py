"""Ensures that a chat's tools, tool calls and tool results reach the model, and that a required call is made."""

import json
from typing import Any, NamedTuple

from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError, RequestError
from endmark.formats.template import probes
from endmark.serve.requests import Chat

_TOOL_NAME = "EMKTOOL"  # Searched for in the rendered prompt, so it must not occur in any template.
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "Looks up.", "parameters": _PARAMETERS}}


def _choice(request: Chat) -> tuple[Any, list[Any] | None]:
    """The mode of `tool_choice`, and the names to which it limits the tools."""
    match request.extra_fields.get("tool_choice"):
        case {"function": {"name": name}}:
            return "required", [name]
        case {"allowed_tools": {"mode": mode, "tools": list(tools)}}:
            return mode, list(map(_name, tools))
        case dict() | list():
            raise RequestError("tool_choice must be none, auto, required, a function or allowed_tools", "tool_choice")
        case mode:
            return mode, None


def _name(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def _tools(request: Chat) -> list[Any]:
    """Returns the tools that the model may call."""
    tools, names = request.extra_fields.get("tools"), _choice(request)[1]
    wanted = {str(name) for name in names or ()}
    return [tool for tool in tools if names is None or str(_name(tool)) in wanted] if isinstance(tools, list) else []


def requires_a_call(request: Chat) -> bool:
    return bool(_choice(request)[0] == "required")


def refuse_unusable_tools(request: Chat) -> None:
    if request.extra_fields.get("functions") or any(message.get("function_call") for message in request.messages):
        raise RequestError(
            "functions and function_call would not reach the model; send tools and tool_calls", "functions"
        )
    if requires_a_call(request) and not _tools(request):
        raise RequestError("tool_choice requires a function that is not among the tools", "tool_choice")


def narrowed_tools(request: Chat, engine: Engine) -> Json:
    """Returns the request fields to change if `tool_choice` allows only some of the tools."""
    mode, names = _choice(request)
    if names is None:
        return {}
    if "allowed_tools" not in request.extra_fields["tool_choice"]:
        return engine.restrict_tools(_tools(request), mode)
    # No engine understands `allowed_tools`.
    return {"tools": tools, "tool_choice": mode} if (tools := _tools(request)) else {"tools": None, "tool_choice": None}


class _Shape(NamedTuple):
    """The features of a chat that decide whether a template renders its tools, tool calls and tool results."""

    has_system_message: bool
    has_tools: bool
    calls: int = 0
    """The number of tool calls in one message: none, one or two."""
    has_text: bool = False
    """Whether that message also has text."""

    def chat(self) -> Json:
        messages = [{"role": "system", "content": "Be brief."}] if self.has_system_message else []
        messages.append({"role": "user", "content": probes.QUESTION})
        if self.calls:
            turn = probes.calls(*(f"{probes.ARGUMENT}{index}" for index in range(self.calls)))
            for function in (call["function"] for call in turn["tool_calls"]):
                function.update(name=_TOOL_NAME, arguments=json.dumps(function["arguments"]))
            messages.append(turn | {"content": probes.ANSWER if self.has_text else ""})
            messages += [probes.result(index) | {"name": _TOOL_NAME} for index in range(self.calls)]
        return {"messages": messages} | ({"tools": [_TOOL]} if self.has_tools else {})


class ToolSupport:
    """Renders probe chats in the engine, whose chat template and message handling may differ from the file's."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._prompts: dict[_Shape, str | None] = {}

    async def refuse_losses(self, request: Chat) -> None:
        messages, extra_fields = request.messages, request.extra_fields
        plain = _Shape(messages[0].get("role") in ("system", "developer"), bool(extra_fields.get("tools")))
        if requires_a_call(request) and await self._lacks(plain, _TOOL_NAME, extra_fields):
            raise self._refusal("tool_choice requires a tool call, but the chat template ignores tools", "tool_choice")
        with_calls = {
            plain._replace(calls=min(len(calls), 2), has_text=bool(message.get("content")))
            for message in messages
            if isinstance(calls := message.get("tool_calls"), list) and calls
        }
        for shape in with_calls:
            if any(
                [await self._lacks(shape, f"{probes.ARGUMENT}{index}", extra_fields) for index in range(shape.calls)]
            ):
                raise self._refusal("the chat template would leave out tool calls that are in the messages", "messages")
        if any(message.get("role") == "tool" for message in messages):
            for shape in with_calls or {plain._replace(calls=1)}:
                if await self._lacks(shape, probes.RESULT, extra_fields):
                    raise self._refusal("the chat template would leave out the tools' results", "messages")

    def if_no_call(self, request: Chat) -> RequestError | None:
        """Returns the error for an answer without a required call.

        An engine can enforce a call only in a format that it parses.
        """
        if not requires_a_call(request) or request.stop_strings:
            return None
        cause = "tool_choice requires a tool call, but the engine finds no format for tool calls in the chat template"
        return self._refusal(cause, "tool_choice")

    def _refusal(self, cause: str, field: str) -> RequestError:
        advice = "start `endmark serve` with --template and a chat template that supports tools"
        if self._engine.is_upstream:
            advice = "give the upstream a chat template that supports tools, or use --template instead of --upstream"
        return RequestError(f"{cause}; {advice}", field)

    async def _lacks(self, shape: _Shape, word: str, extra_fields: Json) -> bool:
        if "chat_template" in extra_fields:  # Some engines let a request bring its own.
            prompt = await self._prompt(shape.chat() | {"chat_template": extra_fields["chat_template"]})
        elif shape in self._prompts:
            prompt = self._prompts[shape]
        else:
            prompt = self._prompts[shape] = await self._prompt(shape.chat())
        return prompt is not None and word not in prompt

    async def _prompt(self, chat: Json) -> str | None:
        """Returns None if the template raises an error, since the client will then see that error."""
        try:
            return await self._engine.chat_text(chat)
        except EngineError as error:
            if error.status >= 500:
                raise
            return None
