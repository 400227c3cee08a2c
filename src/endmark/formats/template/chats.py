"""The probe chats on which two chat templates are compared. A chat's name is also its description in findings."""

from typing import Any

from endmark.formats.template.probes import (
    ANSWER,
    ARGUMENT,
    FOLLOW_UP,
    NEXT_ARGUMENT,
    QUESTION,
    RESULT,
    THOUGHT,
    calls,
    probe,
    reasoning,
    result,
)

SYSTEM = "Speak as a birdwatcher"
REMINDER = "Keep to birds from now on"
_LAST_QUESTION = "How fast can they fly"

ONE_TURN = "[user]"
WITH_SYSTEM = "[system, user]"
TWO_TURNS = "[user, assistant, user]"
THREE_TURNS = "[user, assistant, user, assistant, user]"
SEVERAL_TURNS = "[system, user, assistant, user]"
LATE_SYSTEM = "[user, assistant, system, user]"
SECOND_SYSTEM = "[system, user, assistant, system, user]"
TWO_USERS = "[user, user]"
WITH_TOOLS = ("[user] with tools", "[system, user] with tools")
TOOL_RESULT = "[user, tool call, result]"
# Every client sends these, and llama-server renders the like of them as it starts.
BASIC = (ONE_TURN, WITH_SYSTEM, SEVERAL_TURNS)
# Ollama renders these with a Go template just as it was written.
PLAIN = (*BASIC, TWO_TURNS, THREE_TURNS)
# Agent frameworks send these, though few models were trained on them.
AGENT_CHATS = (LATE_SYSTEM, SECOND_SYSTEM, TWO_USERS)

_ROLES = {SYSTEM: "system", REMINDER: "system", QUESTION: "user", FOLLOW_UP: "user", ANSWER: "assistant"}
_SWITCHES = ("enable_thinking", "thinking")
_RICH_ARGUMENTS = {"word": ARGUMENT, "limit": 2, "exact": True, "sorts": ["é", {"by": None}]}


def chats() -> list[dict[str, Any]]:
    system, reminder, question, follow_up, answer = ({"role": r, "content": text} for text, r in _ROLES.items())
    call, both = calls(ARGUMENT), calls(ARGUMENT, NEXT_ARGUMENT)
    rich = call["tool_calls"][0] | {"function": call["tool_calls"][0]["function"] | {"arguments": _RICH_ARGUMENTS}}
    with_whitespace = [
        message | {"content": f" {message['content']}\n"} for message in (system, question, answer, follow_up)
    ]
    thought, reasoned_call = answer | reasoning(THOUGHT), call | reasoning(THOUGHT)
    after_call = result(0), answer, follow_up

    def chat(name: str, *messages: dict[str, Any], prompt: bool = True, tools: bool = False, **further: Any) -> Any:
        expected_texts = [word for word in (*_ROLES, RESULT) if any(word in message["content"] for message in messages)]
        uses_tools = tools or any("tool_calls" in message for message in messages)
        return probe(name, expected_texts, list(messages), prompt, uses_tools, **further)

    def continued(whole: dict[str, Any], after: str) -> dict[str, Any]:
        """Marks a chat whose last two messages continue an earlier request, which ended with the text `after`."""
        return whole | {"continues_after": after}

    return [
        chat(ONE_TURN, question),
        chat(WITH_SYSTEM, system, question),
        continued(chat(SEVERAL_TURNS, system, question, answer, follow_up), after=QUESTION),
        chat(TWO_TURNS, question, answer, follow_up),
        chat(THREE_TURNS, question, answer, follow_up, answer, question | {"content": _LAST_QUESTION}),
        chat("[user, assistant] to train on", question, answer, prompt=False),
        chat("messages with blanks around them", *with_whitespace),
        chat("[user] with reasoning on", question, **dict.fromkeys(_SWITCHES, True), reasoning_effort="high"),
        chat("[user] with reasoning off", question, **dict.fromkeys(_SWITCHES, False), reasoning_effort="low"),
        chat("[user, reasoning and answer] to train on", question, thought, prompt=False),
        chat("[user, reasoning and answer, user]", question, thought, follow_up),
        chat(WITH_TOOLS[0], question, tools=True),
        chat(WITH_TOOLS[1], system, question, tools=True),
        chat("[user, tool call] to train on", question, call, prompt=False),
        chat(TOOL_RESULT, question, call, result(0)),
        chat("[user, two tool calls, their results]", question, both, result(0), result(1)),
        chat("[user, text and a tool call, result]", question, thought | {"tool_calls": [rich]}, result(0)),
        continued(chat("[user, tool call, result, assistant, user]", question, call, *after_call), after=RESULT),
        continued(
            chat("[user, reasoning and tool call, result, assistant, user]", question, reasoned_call, *after_call),
            after=RESULT,
        ),
        chat(LATE_SYSTEM, question, answer, reminder, follow_up),
        chat(SECOND_SYSTEM, system, question, answer, reminder, follow_up),
        chat(TWO_USERS, question, follow_up),
    ]
