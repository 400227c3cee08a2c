"""Requests in other dialects, read into the neutral one."""

import asyncio

import pytest

from endmark.backends.errors import EngineError, RequestError
from endmark.backends.llama_server import LlamaServer
from endmark.backends.stream_assembly import assemble_reply
from endmark.serve.generate.dialects.messages import Messages
from endmark.serve.generate.dialects.messages_reply import MessagesReply
from endmark.serve.generate.dialects.responses import Responses
from endmark.serve.generate.tools import narrowed_tools, refuse_unusable_tools

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [PICTURE]},
    {
        "role": "assistant",
        "content": [{"type": "text", "text": "So."}],
        "reasoning_content": "Hm.",
        "tool_calls": [CALL],
    },
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
    {"role": "user", "content": [{"type": "text", "text": "And?"}]},
]


async def streamed(chunks):
    for chunk in chunks:
        yield chunk


def test_an_anthropic_history():
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "So.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "é"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "ok"}]}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    turns = ("user", [picture]), ("assistant", said), ("user", [result, {"type": "text", "text": "And?"}])
    messages = [{"role": role, "content": content} for role, content in turns]
    chat = Messages(
        system=[{"type": "text", "text": "Be brief."}], messages=messages, max_tokens=3.0, top_k=2
    ).as_chat()
    assert (chat.messages, chat.limit, chat.extra_fields) == (HISTORY, 3, {"top_k": 2})


def test_a_responses_history():
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE["image_url"]["url"]}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "1", "output": "ok"},
        {"type": "message", "role": "user", "content": "And?"},
    ]
    chat = Responses(instructions="Be brief.", input=items, max_output_tokens=3, store=False, top_k=2).as_chat()
    assert (chat.messages, chat.limit, chat.extra_fields) == (HISTORY, 3, {"top_k": 2})


def test_a_per_request_hash_does_not_defeat_the_prompt_cache():
    stamped = (f"x-anthropic-billing-header: cc_version=2; cch={stamp};You are" for stamp in ("a5145", "0f3c1"))
    first, second = (Messages(system=system, messages=[]).as_chat() for system in stamped)
    assert first == second


@pytest.mark.parametrize(
    ("choice", "mode"),
    [
        ({"type": "function", "name": "g"}, "required"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "g"}]}, "required"),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "g"}]}, "auto"),
    ],
)
def test_a_named_tool_is_the_only_one(choice, mode):
    tools = [{"type": "function", "name": name} for name in "fg"]
    fields = narrowed_tools(Responses(input="a", tools=tools, tool_choice=choice).as_chat(), LlamaServer(client=None))
    assert ([tool["function"]["name"] for tool in fields["tools"]], fields["tool_choice"]) == (["g"], mode)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "r"}, "previous_response_id"),
        ({"input": [{"type": "item_reference"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "name": "f"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_refusals(fields, named):
    with pytest.raises(RequestError, match=named):
        refuse_unusable_tools(Responses(**{"input": "a"} | fields).as_chat())


def test_text_and_two_tool_calls_of_which_the_last_is_truncated():
    calls = [{"index": 0, **CALL}, {"index": 1, "id": "2", "function": {"name": "g", "arguments": '{"a'}}]
    choices = [{"delta": {"content": "So."}}, {"delta": {"tool_calls": calls}}, {"finish_reason": "length"}]
    reply = asyncio.run(MessagesReply("m").complete_reply(streamed({"choices": [choice]} for choice in choices)))
    assert [block.get("input", block.get("text")) for block in reply["content"]] == ["So.", {"a": "é"}, {}]
    assert reply["stop_reason"] == "max_tokens"


def test_a_reply_that_is_not_streamed_has_a_limit_on_probabilities():
    chunk = {"choices": [{"index": 0, "logprobs": {"content": [{"top_logprobs": [{}] * 1000}]}}]}
    with pytest.raises(EngineError, match="ask for a stream"):
        asyncio.run(assemble_reply(streamed([chunk] * 500), dict))
