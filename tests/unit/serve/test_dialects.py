"""Requests in other dialects, read into the neutral one."""

import asyncio
import json

import pytest

from endmark.backends.errors import EngineError, RequestError
from endmark.backends.llama_server import LlamaServer
from endmark.backends.stream_assembly import assemble_reply
from endmark.backends.vllm import Vllm
from endmark.serve.generate.dialects.content_blocks import left_out
from endmark.serve.generate.dialects.messages import Messages
from endmark.serve.generate.dialects.messages_reply import MessagesReply
from endmark.serve.generate.dialects.responses import Responses
from endmark.serve.generate.dialects.responses_reply import ResponsesReply
from endmark.serve.generate.stop_strings import stop_streamed_answers
from endmark.serve.generate.tools import narrowed_tools, refuse_unusable_tools
from endmark.serve.http.responses import Framing

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
NAMESPACE = {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]}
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
        ({"input": [{"type": "item_reference"}]}, "item_reference.*store: false"),
        ({"input": [{"id": "msg_1"}]}, "store: false"),
        ({"tools": [{"type": "function", "name": "a__b"}, NAMESPACE]}, "two tools"),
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


def test_no_block_of_a_message_vanishes():
    text = [{"type": "text", "text": "inner"}]
    blocks = {
        "The tool f is now available.": {"type": "tool_reference", "tool_name": "f"},
        "Title: T\nSource: S\ninner": {"type": "search_result", "title": "T", "source": "S", "content": text},
        "Title: T\nplain": {"type": "document", "title": "T", "source": {"type": "text", "data": "plain"}},
        "Context: C\ninner": {"type": "document", "context": "C", "source": {"type": "content", "content": text}},
        left_out("A PDF"): {"type": "document", "source": {"type": "base64", "data": "AA"}},
        left_out("An image"): {"type": "image", "source": {"type": "file", "file_id": "1"}},
        left_out("A block of the type novel"): {"type": "novel", "content": {"error": 1}},
    }
    for expected, block in blocks.items():
        content = [{"type": "tool_result", "content": [block]}, block]
        result, user = Messages(messages=[{"role": "user", "content": content}]).as_chat().messages
        assert (result["content"], "\n".join(part["text"] for part in user["content"])) == (expected, expected)


def test_the_last_effort_holds():
    late = {"role": "system", "content": "a", "output_config": {"effort": "low"}}
    chat = Messages(messages=[late], output_config={"effort": "high"}).as_chat()
    assert (chat.messages, chat.extra_fields) == ([{"role": "system", "content": "a"}], {"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"type": "namespace", "name": "n"}, ["n__f", "n__g"]),
        ({"type": "function", "name": "f", "namespace": "n"}, ["n__f"]),
        ({"type": "function", "name": "f"}, ["f"]),
        ({"type": "function", "name": "g"}, ["n__g"]),
        ({"type": "web_search"}, []),
    ],
)
@pytest.mark.parametrize("engine", [LlamaServer, Vllm])
def test_allowed_tools_and_namespaces(entry, names, engine):
    f, g = ({"type": "function", "name": name} for name in "fg")
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [entry]}
    request = Responses(input="a", tools=[f, {"type": "namespace", "name": "n", "tools": [f, g]}], tool_choice=choice)
    tools = narrowed_tools(request.as_chat(), engine(client=None))["tools"]
    assert [tool["function"]["name"] for tool in tools or ()] == names


def test_a_failure_in_a_responses_stream():
    dialect = ResponsesReply("m", Responses(input="a"))
    sent = Framing(dialect=dialect).failure(EngineError(500, "gone"), is_mid_answer=True)
    *_, error, failed = events = [json.loads(line[6:]) for line in sent.splitlines() if line.startswith(b"data:")]
    assert [event["sequence_number"] for event in events] == [0, 1, 2, 3]
    assert error.items() >= {"type": "error", "code": "server_error", "message": "gone", "param": None}.items()
    assert (failed["response"]["status"], failed["response"]["error"]["code"]) == ("failed", "server_error")


@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_stop_string_in_vllms_stream(size):
    """Its content starts with the blank line that follows the reasoning."""
    text, asked = "\n\nYes!\nNo", {"stream_options": {"include_usage": True}}
    deltas = [{"reasoning": "a\nb"}, *({"content": text[at : at + size]} for at in range(0, len(text), size))]
    usages = ({"prompt_tokens": 5, "completion_tokens": count} for count in range(1, 99))
    chunks = (
        {"choices": [{"index": 0, "delta": delta}], "usage": usage}
        for delta, usage in zip(deltas, usages, strict=False)
    )
    reply = asyncio.run(assemble_reply(stop_streamed_answers(streamed(chunks), ["!\n", "\n\n"], asked), dict))
    (choice,) = reply["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"], choice["stop_reason"]) == (
        "a\nb",
        "\n\nYes",
        "!\n",
    )
    assert reply["usage"]["completion_tokens"] == 2 + text.rindex("\n") // size


@pytest.mark.parametrize("request_with", [lambda m: Responses(input=[m]), lambda m: Messages(messages=[m])])
def test_an_unknown_role_is_refused_and_not_left_to_the_template(request_with):
    with pytest.raises(ValueError, match="'system', 'developer', 'user'"):
        request_with({"role": "User", "content": "Hello"})


def test_empty_input():
    empty = {"type": "document", "source": {"type": "text", "data": ""}}
    assert Messages(messages=[{"role": "user", "content": [empty]}]).as_chat().messages == [
        {"role": "user", "content": ""}
    ]
    with pytest.raises(RequestError, match="input has no message"):
        Responses(input=[]).as_chat()
