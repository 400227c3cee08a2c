"""What coding agents need of `serve`. Replies are validated against the types of both SDKs."""

import json

import anthropic.types
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from support.scripted import calling, scripted
from support.warm import serving

QUESTION = [{"role": "user", "content": "When is high tide?"}]
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
TIDE = {"type": "function", "name": "high_tide", "description": "When.", "parameters": SCHEMA}
TIDES = {"type": "namespace", "name": "mcp__tides", "description": "Of the sea.", "tools": [TIDE]}
THINKS = (
    "{{ raise_exception('no such effort') if reasoning_effort == 'max' }}{{ reasoning_effort or '' }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|fertig|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCRIPT = ("<think>", "\nI", " know:", " STOP", ".\n", "</think>", "\n\n", "At", " noon", " ST", "OP", " and", " more")
TYPES = {
    "/v1/responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}


def events(server, path, body):
    reply = server.post(path, json=body | {"stream": True}).raise_for_status()
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def valid(server, path, body):
    """The whole reply and the streamed events, once they are seen to be of the SDK's types."""
    body = {"temperature": 0} | body
    whole, streamed = server.post(path, json=body).raise_for_status().json(), events(server, path, body)
    of_reply, of_event = map(TypeAdapter, TYPES[path])
    of_reply.validate_python(whole)
    assert [of_event.validate_python(event).type for event in streamed] == [event["type"] for event in streamed]
    return whole, streamed


@pytest.fixture(scope="module", params=["embedded", "b9222"])
def thinker(request):
    with serving(
        scripted(SCRIPT, THINKS, user_defined=("<think>", "</think>")), "-c", 512, engine=request.param
    ) as server:
        yield server


@pytest.fixture(scope="module")
def caller():
    with serving(calling("mcp__tides__high_tide", {"input": "Brest"}), "-c", 1024) as server:
        yield server


@pytest.mark.parametrize(
    ("tool", "call"),
    [
        (TIDE, {"type": "function_call", "arguments": {"input": "Brest"}}),
        ({"type": "custom", "name": "high_tide"}, {"type": "custom_tool_call", "input": "Brest"}),
    ],
)
def test_a_call_comes_back_under_its_namespace(caller, tool, call):
    tools = [TIDES | {"tools": [tool]}, TIDE, {"type": "web_search"}]
    whole, streamed = valid(caller, "/v1/responses", {"input": QUESTION, "tools": tools})
    for item in whole["output"][0], streamed[-2]["item"]:
        parsed = item | {"arguments": json.loads(item.get("arguments", "0"))}
        assert parsed.items() >= (call | {"name": "high_tide", "namespace": "mcp__tides"}).items()
    result = {"type": f"{call['type']}_output", "call_id": item["call_id"], "output": "14:05"}
    answered, _ = valid(caller, "/v1/responses", {"input": [*QUESTION, item, result], "tools": tools})
    assert answered["output"][0]["content"][0]["text"].endswith("Done.")


def test_a_call_in_messages(caller):
    body = {"messages": QUESTION, "tools": [{"name": "mcp__tides__high_tide", "input_schema": SCHEMA}]}
    assert valid(caller, "/v1/messages", body)[0]["content"][0]["input"] == {"input": "Brest"}


def test_a_full_context_and_other_errors(caller):
    created, _, failed = events(caller, "/v1/responses", {"input": "a " * 2000})
    assert (created["type"], failed["type"], failed["sequence_number"]) == ("response.created", "response.failed", 2)
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert events(caller, "/v1/responses", {"input": "a " * 600_000})[-1]["type"] == "response.failed"
    refusal = caller.post("/v1/messages", json={"messages": [{"role": "user", "content": "a " * 2000}]}).json()
    assert (refusal["type"], refusal["error"]["message"][:20]) == ("error", "prompt is too long: ")
    for path, body in ("/v1/messages", {}), ("/v1/messages/count_tokens", {"messages": 1}), ("/v1/messages/x", {}):
        anthropic.types.ErrorResponse.model_validate(caller.post(path, json=body).json())


def test_an_image_for_a_model_that_reads_none(caller):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    counts = [
        caller.post("/v1/messages/count_tokens", json={"messages": [{"role": "user", "content": content}]}).json()
        for content in ([image], "[An image was left out here, because this model cannot read it.]")
    ]
    assert counts[0] == counts[1] != {"input_tokens": 0}
    valid(caller, "/v1/messages", {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1})


@pytest.mark.parametrize(
    ("stop", "answer", "tokens"), [("STOP", "At noon ", 11), ("know", "At noon STOP and more", 14)]
)
def test_a_stop_string_applies_to_the_answer(thinker, stop, answer, tokens):
    body = {"messages": QUESTION, "temperature": 0, "stop": [stop, "\n"], "n": 2}
    reply = thinker.post("/v1/chat/completions", json=body).json()
    said = [
        (c["message"]["reasoning_content"].strip(), c["message"]["content"], c["finish_reason"])
        for c in reply["choices"]
    ]
    assert (said, reply["usage"]["completion_tokens"]) == ([("I know: STOP.", answer, "stop")] * 2, 2 * tokens)
    chunks = events(thinker, "/v1/chat/completions", body | {"n": 1})
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == answer
    assert (chunks[-1]["choices"][0]["finish_reason"], any("timings" in chunk for chunk in chunks[:-1])) == (
        "stop",
        False,
    )

    message, _ = valid(thinker, "/v1/messages", {"messages": QUESTION, "stop_sequences": [stop]})
    assert (message["content"][1]["text"], message["usage"]["output_tokens"]) == (answer, tokens)
    assert message["stop_sequence"] == (stop if stop == "STOP" else None)
    response, _ = valid(thinker, "/v1/responses", {"input": QUESTION, "stop": stop})
    assert response["output"][1]["content"][0]["text"] == answer
    assert 3 <= response["usage"]["output_tokens_details"]["reasoning_tokens"] <= 6


def test_a_stop_string_can_still_end_the_reasoning(thinker):
    body = {"messages": QUESTION, "temperature": 0, "stop": "</think>"}
    assert thinker.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == ""


def test_an_effort_reaches_the_template_unless_that_refuses_it(thinker):
    def length(effort):
        body = {"messages": QUESTION, "output_config": {"effort": effort}, "max_tokens": 1}
        usage = thinker.post("/v1/messages", json=body).raise_for_status().json()["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    assert (length("low"), length("max")) == (length(None) + 1, length(None))
