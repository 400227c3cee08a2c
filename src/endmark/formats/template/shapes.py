"""The shapes in which clients send a message, and whether a chat template loses each.

A shape is a probe chat of `chats.py` written in another way. It should give the prompt that the plain chat gives.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from endmark.formats.template.chats import ONE_TURN, REMINDER, SYSTEM, TOOL_RESULT, TWO_TURNS, WITH_SYSTEM
from endmark.formats.template.probes import ANSWER, ARGUMENT, QUESTION, RESULT, Loss

DEVELOPER = "the developer role"
LATE_DEVELOPER = "a developer message after the first"
SYSTEM_PARTS = "a system message in text parts"
USER_PARTS = "a user's text parts"
ANSWER_PARTS = "an answer in text parts"
TOOL_PARTS = "a tool's text parts"
NULL_CONTENT = "null content beside a tool call"
STRING_ARGUMENTS = "arguments as a JSON string"
OBJECT_ARGUMENTS = "arguments as an object"

DEVELOPER_MESSAGES = (DEVELOPER, LATE_DEVELOPER)
PARTS = {SYSTEM_PARTS: "system", USER_PARTS: "user", ANSWER_PARTS: "assistant", TOOL_PARTS: "tool"}

# Some templates take only the first part of a list.
_SECOND_PART = "Think of the weather too"
_Messages = list[dict[str, Any]]


def _as_developer(messages: _Messages) -> _Messages:
    return [messages[0] | {"role": "developer"}, *messages[1:]]


def _with_late_developer(messages: _Messages) -> _Messages:
    """Codex starts every chat so."""
    return [messages[0], {"role": "developer", "content": REMINDER}, *messages[1:]]


def _in_parts(role: str, messages: _Messages) -> _Messages:
    def parts(content: str | _Messages) -> _Messages:
        if isinstance(content, str):
            return [{"type": "text", "text": text} for text in (content, _SECOND_PART)]
        # The template demands parts of its own kind, perhaps exactly one.
        return [content[0] | {"text": f"{content[0]['text']} {_SECOND_PART}"}]

    return [each | {"content": parts(each["content"])} if each["role"] == role else each for each in messages]


def _with_null(messages: _Messages) -> _Messages:
    return [message | {"content": None} if "tool_calls" in message else message for message in messages]


def _with_arguments(arguments: object, messages: _Messages) -> _Messages:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        each | {"tool_calls": list(map(changed, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


class _Shape(NamedTuple):
    plain_chat: str
    reshape: Callable[[_Messages], _Messages]
    text: str
    """What the reshaped message says."""


_ARGUMENTS = {"word": ARGUMENT}
_SHAPES = {
    DEVELOPER: _Shape(WITH_SYSTEM, _as_developer, SYSTEM),
    LATE_DEVELOPER: _Shape(WITH_SYSTEM, _with_late_developer, SYSTEM),
    SYSTEM_PARTS: _Shape(WITH_SYSTEM, partial(_in_parts, "system"), SYSTEM),
    USER_PARTS: _Shape(ONE_TURN, partial(_in_parts, "user"), QUESTION),
    ANSWER_PARTS: _Shape(TWO_TURNS, partial(_in_parts, "assistant"), ANSWER),
    TOOL_PARTS: _Shape(TOOL_RESULT, partial(_in_parts, "tool"), RESULT),
    NULL_CONTENT: _Shape(TOOL_RESULT, _with_null, ARGUMENT),
    STRING_ARGUMENTS: _Shape(TOOL_RESULT, partial(_with_arguments, json.dumps(_ARGUMENTS)), ARGUMENT),
    OBJECT_ARGUMENTS: _Shape(TOOL_RESULT, partial(_with_arguments, _ARGUMENTS), ARGUMENT),
}
ALL = tuple(_SHAPES)


def with_shapes(chat: dict[str, Any]) -> dict[str, Any]:
    """A probe chat for the worker, with the messages of each of its shapes for each of its variants."""
    own = {name: shape for name, shape in _SHAPES.items() if shape.plain_chat == chat["name"]}
    return chat | {"shapes": {name: [own[name].reshape(each["messages"]) for each in chat["contexts"]] for name in own}}


def losses(results: list[dict[str, Any]], chats: Mapping[str, str]) -> dict[str, Loss]:
    """What the worker's `results` show to be lost. `chats` has the prompts of the plain chats."""
    found = {}
    for result in (each for each in results if "shape" in each):
        shape = _SHAPES[name := result["shape"]]
        plain = chats.get(shape.plain_chat, "")
        # A template may have no place for such a message in any shape. A developer's text can still join the user's.
        if shape.text not in plain and not (name == DEVELOPER and QUESTION in chats.get(ONE_TURN, "")):
            continue
        if "refusal" in result:
            found[name] = Loss("raises on", result["refusal"])
        elif loss := _silent_loss(name, result["text"], plain):
            found[name] = loss
    return found


def _silent_loss(name: str, prompt: str, plain: str) -> Loss | None:
    def gained(*texts: str) -> bool:
        return any(prompt.count(text) > plain.count(text) for text in texts)

    added = REMINDER if name == LATE_DEVELOPER else _SECOND_PART if name in PARTS else ""
    if _SHAPES[name].text not in prompt or added not in prompt:
        return Loss("leaves out")
    if gained("'type': 'text'", "None", "null"):
        return Loss("writes a Python repr for")
    if gained(json.dumps(json.dumps(_ARGUMENTS))):
        return Loss("quotes and escapes")
    return None
