"""The probe chats that show which tokens a chat template writes around messages, and the result of rendering them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

# Findings quote these texts. They have only letters and spaces, so that quoting and escaping leave them unchanged.
# They are searched for in a template's output, so none may contain another, or be likely in a template's own text.
QUESTION = "Where do swallows winter"
ANSWER = "They fly to Africa"
FOLLOW_UP = "When do they return"
THOUGHT = "Swallows are migrants"
ARGUMENT = "Find the barn swallow"
NEXT_ARGUMENT = "Find the house martin"
RESULT = "It crosses the Sahara"
# Placeholders for the variables `bos_token`, `eos_token` and `sep_token`. They show where a template uses those, and
# make its output the same for every vocabulary.
BOS = "<|the_bos_token|>"
EOS = "<|the_eos_token|>"
SEP = "<|the_sep_token|>"

# The output must be the same on every run, so a template is told this time.
PROBE_TIME = 1_700_000_000

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_Message = dict[str, Any]

TOOL_NAME = "lookup_word"
_TOOL = {
    "name": TOOL_NAME,
    "description": "Looks a word up.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}


class Loss(NamedTuple):
    """What a template does to a message that is sent in a certain shape."""

    verb: str
    error: str | None = None
    """The text of the error, if it raises one."""


class Rewrite(NamedTuple):
    """A chat whose prompt is no prefix of its continuation's."""

    chat: str
    earlier: str
    later: str
    switch: Mapping[str, bool]
    """The template's own variable that keeps the history as it is, if it has one, with the value that does."""


class Rendering(NamedTuple):
    """A template's output for each probe that it accepted, or why there is none."""

    outputs: Mapping[str, str] = {}
    failure: str | None = None
    broken: bool = False
    """Whether the template itself is at fault, so that an engine would fail on it too."""
    chats: Mapping[str, str] = {}
    """Its output for each chat in `chats.py`. Unlike in `outputs`, a call of `raise_exception` is never ignored."""
    refusals: Mapping[str, str] = {}
    """The chats on which it raises an error, each with the error's text."""
    drops: frozenset[str] = frozenset()
    """The chats in which it leaves out a message."""
    dialect: frozenset[tuple[str, str]] = frozenset()
    """The Jinja features that it uses, such as `("filter", "trim")`.

    Syntax counts wherever it appears. Filters, tests and calls count only if a plain chat reaches them.
    """
    lost_shapes: Mapping[str, Loss] = {}
    """Those of `shapes.py` that do not reach the model whole, if an engine hands them to the template."""
    content_loops: frozenset[str] = frozenset()
    """What its loops over a message's parts iterate, such as `message.content`. Some engines go by those."""
    rewrite: Rewrite | None = None


def probes() -> list[dict[str, Any]]:
    """The probes from which end-of-turn tokens and role headers are found."""
    question = {"role": "user", "content": QUESTION}
    answer = {"role": "assistant", "content": ANSWER}
    follow_up = {"role": "user", "content": FOLLOW_UP}
    return [
        probe("prompt", [QUESTION], [question], prompt=True),
        probe("answer", [ANSWER], [question, answer]),
        probe("dialogue", [ANSWER, FOLLOW_UP], [question, answer, follow_up], prompt=True),
        probe("separator", [ANSWER], [question, answer], sep_token=SEP),
        probe("reasoning", [THOUGHT, ANSWER], [question, answer | reasoning(THOUGHT)]),
        probe("call", [ARGUMENT], [question, calls(ARGUMENT)]),
        probe("result", [ARGUMENT, RESULT], [question, calls(ARGUMENT), result(0)], prompt=True),
        probe("calls", [ARGUMENT, NEXT_ARGUMENT], [question, calls(ARGUMENT, NEXT_ARGUMENT)]),
    ]


def probe(
    name: str,
    expected_texts: list[str],
    messages: list[_Message],
    prompt: bool = False,
    offers_tools: bool = False,
    **further: Any,
) -> dict[str, Any]:
    """One chat for the worker to render. Its output must contain all `expected_texts`.

    Templates differ in the form of message that they accept, so several variants are given, the most common first.
    """
    uses_tools = offers_tools or ARGUMENT in expected_texts
    variants = [
        messages,
        [_with_json_arguments(message) for message in messages],
        [reasoning("") | message if message["role"] == "assistant" else message for message in messages],
        [{"role": "system", "content": "Be brief."}, *messages],
        [_with_parts(message) for message in messages],
        [_with_parts(message) if message["role"] == "user" else message for message in messages],
    ]
    variables = {"bos_token": BOS, "eos_token": EOS, "add_generation_prompt": prompt, **further}
    tools = {"tools": [{"type": "function", "function": _TOOL}]} if uses_tools else {}
    distinct = [variant for index, variant in enumerate(variants) if variant not in variants[:index]]
    contexts = [{**variables, **tools, "messages": variant} for variant in distinct]
    return {"name": name, "expected_texts": expected_texts, "uses_tools": uses_tools, "contexts": contexts}


def reasoning(text: str) -> _Message:
    return dict.fromkeys(REASONING_FIELDS, text)


def result(index: int) -> _Message:
    return {"role": "tool", "tool_call_id": _call_id(index), "name": TOOL_NAME, "content": RESULT}


def _call_id(index: int) -> str:
    return f"call0000{index}"  # Mistral's templates demand nine letters or digits.


def calls(*words: str) -> _Message:
    functions = [{"name": TOOL_NAME, "arguments": {"word": word}} for word in words]
    calls = [{"id": _call_id(i), "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_json_arguments(message: _Message) -> _Message:
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_parts(message: _Message) -> _Message:
    languages = {"source_lang_code": "en", "target_lang_code": "de"}  # Translation models demand them.
    return message | {"content": [{"type": "text", "text": message["content"], **languages}]}
