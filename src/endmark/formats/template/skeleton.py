"""Finds the parts of a chat that a template leaves out, by rendering it with a known text in the place of each.

A chat's own texts would not show it, as templates trim and escape them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endmark.formats.template.probes import REASONING_FIELDS
from endmark.models.special_tokens import REASONING_END, REASONING_START

REASONING, TOOL_CALLS = "reasoning", "tool calls"

Message = Mapping[str, Any]


class Skeleton(NamedTuple):
    messages: list[Message]
    parts: dict[str, str]
    """For each text that must be rendered: its message's role, `REASONING` or `TOOL_CALLS`."""

    def dropped_from(self, rendered: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part for text, part in self.parts.items() if text not in rendered))


def shape_of(messages: Sequence[Message]) -> tuple[object, ...]:
    """Chats of one shape lose the same parts."""
    shapes = ((each["role"], type(each.get("content")), *filter(each.get, each)) for each in messages)
    return (*shapes, _has_inline_reasoning(messages[-1]))


def _has_inline_reasoning(message: Message) -> bool:
    content = message.get("content")
    return message["role"] == "assistant" and isinstance(content, str) and REASONING_END in content


def skeleton_of(messages: Sequence[Message]) -> Skeleton:
    skeleton = Skeleton([], {})

    def text_for(part: str) -> str:
        skeleton.parts[text := f"part{len(skeleton.parts)}of{len(messages)}messages"] = part
        return text

    for index, original in enumerate(messages, 1):
        message, content = dict(original), original.get("content")
        if calls := original.get("tool_calls"):
            # Many templates leave out the text beside a call, on purpose.
            message["tool_calls"] = [_renamed(calls[0], text_for(TOOL_CALLS))]
        elif content:
            text = text_for(original["role"])
            message["content"] = [{"type": "text", "text": text}] if isinstance(content, list) else text
        # They also leave out the reasoning of earlier answers.
        if index == len(messages) and not calls and _has_inline_reasoning(original):
            message["content"] = f"{REASONING_START}\n{text_for(REASONING)}\n{REASONING_END}\n\n{message['content']}"
        elif index == len(messages) and (fields := list(filter(original.get, REASONING_FIELDS))):
            message |= dict.fromkeys(fields, text_for(REASONING))
        skeleton.messages.append(message)
    return skeleton


def _renamed(call: Message, name: str) -> Message:
    function = call.get("function")
    return {**call, "function": function | {"name": name}} if isinstance(function, dict) else {**call, "name": name}
