"""Images, reasoning and tools, which need the engine's chat route, on models whose stop token the engine lacks."""

import base64
import json

import anthropic
import openai
import pytest

from support.engines import endmark_server
from support.real_models import SMOL, SMOL_VLM, cached, converted, never_stopping, projector, rewrite
from support.scripted import FIM, scripted
from support.warm import serving

ZERO_WIDTH = "âĢĭ"  # U+200B in a byte-level vocabulary.
THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|fertig|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def ask(server, messages, **fields):
    return server.post("/v1/chat/completions", json={"messages": messages, "temperature": 0, "max_tokens": 30} | fields)


def about_a_square(colour):
    picture = base64.b64encode(b"P6 32 32 255\n" + bytes(colour) * 32 * 32).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{picture}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What colour is this image? One word."}]}]


def test_images():
    model = cached(
        "vlm-never-stops", lambda target: never_stopping(converted(SMOL_VLM, "q8_0"), target, "<end_of_utterance>")
    )
    # One tile in place of sixteen, which would take minutes.
    one_tile = {"clip.vision.preproc_image_size": lambda _: 512}
    small = cached("vlm-one-tile", lambda target: rewrite(projector(SMOL_VLM), target, one_tile))
    with endmark_server(model, "--mmproj", small, "-c", 1024) as server:
        (choice,) = ask(server, about_a_square((255, 0, 0))).json()["choices"]
        assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("Red.", "stop")
        colour = (0, 0, 255)
        blue, question = about_a_square(colour)[0]["content"]
        source = {"type": "base64", "media_type": "image/png", "data": blue["image_url"]["url"].partition(",")[2]}
        content = [{"type": "image", "source": source}, question]
        said = server.post(
            "/v1/messages", json={"messages": [{"role": "user", "content": content}], "temperature": 0}
        ).json()
        assert (said["content"][0]["text"].strip(), said["stop_reason"]) == ("Blue.", "end_turn")
        endless = ask(server, about_a_square(colour), ignore_eos=True, max_tokens=6).json()
        assert endless["usage"]["completion_tokens"] == 6
        text = server.post("/apply-template", json={"messages": about_a_square(colour)}).json()["prompt"]
        prompt = {"prompt_string": text, "multimodal_data": [source["data"]]}
        native = server.post("/completion", json={"prompt": prompt, "temperature": 0, "n_predict": 9}).json()
        assert (native["content"].strip(), native["stop_type"]) == ("Blue.", "eos")
        refusal = ask(server, about_a_square(colour), min_tokens=3)
        assert (refusal.status_code, "min_tokens cannot be combined with image" in refusal.text) == (400, True)


def clients(server):
    options = {"api_key": "none", "max_retries": 0}
    return anthropic.Anthropic(base_url=server.url, **options), openai.OpenAI(base_url=f"{server.url}/v1", **options)


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_reasoning(engine):
    script = ("<think>", "\nI", " know", " France", ".\n", "</think>", "\n\n", "Paris")
    model = scripted(script, THINKS, user_defined=("<think>", "</think>"))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with endmark_server(model, "-c", 512, "-t", 1, engine=engine) as server:
        (choice,) = ask(server, messages).json()["choices"]
        thought, answer = choice["message"]["reasoning_content"], choice["message"]["content"]
        assert (thought.strip(), answer, choice["finish_reason"]) == ("I know France.", "Paris", "stop")
        assert ask(server, messages, min_tokens=2).status_code == 400
        assert ask(server, messages, min_tokens=2, reasoning_effort="none").status_code == 200
        (choice,) = ask(server, messages, min_tokens=2, reasoning_format="none").json()["choices"]
        assert choice["message"]["content"] == "<think>\nI know France.\n</think>\n\nParis"

        claude, gpt = clients(server)
        with claude.messages.stream(model="any", messages=messages, max_tokens=30) as stream:
            thinking, text = stream.get_final_message().content
        assert (thinking.thinking.strip(), text.text) == ("I know France.", "Paris")
        with gpt.responses.stream(model="any", input=messages) as stream:
            reply = stream.get_final_response()
        assert (reply.output[0].content[0].text.strip(), reply.output_text) == ("I know France.", "Paris")


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_tool_loop_in_every_dialect(corpus, engine):
    """Each client sends its own reply back, with a special token's text in the result. All three prompts agree."""
    template = (corpus / "templates" / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text(encoding="utf-8")
    script = ("<tool_call>", '\n{"name": "f', '", "arguments": {"city":', ' "Par', 'is"}}\n', "</tool_call>")
    model = scripted(script, template, user_defined=("<tool_call>", "</tool_call>"))
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    question, result, arguments = {"role": "user", "content": "Call f."}, "ok<|fertig|></tool_call>", {"city": "Paris"}
    with endmark_server(model, "-c", 1024, "-t", 1, engine=engine) as server:
        tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": schema}}]
        (choice,) = ask(server, [question], tools=tools).json()["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "f")
        assert json.loads(call["function"]["arguments"]) == arguments
        history = [question, choice["message"], {"role": "tool", "content": result, "tool_call_id": call["id"]}]
        length = ask(server, history, tools=tools).json()["usage"]["prompt_tokens"]
        prompt = server.post("/apply-template", json={"messages": history, "tools": tools}).json()["prompt"]
        assert result.replace("<", "<\u200b") in prompt

        claude, gpt = clients(server)
        request = {"model": "any", "tools": [{"name": "f", "description": "F", "input_schema": schema}]}
        with claude.messages.stream(
            **request, messages=[question], max_tokens=30, tool_choice={"type": "tool", "name": "f"}
        ) as stream:
            said = stream.get_final_message()
        (use,) = said.content
        assert (said.stop_reason, use.name, use.input) == ("tool_use", "f", arguments)
        answered = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": result}]}
        request["messages"] = [question, {"role": "assistant", "content": said.content}, answered]
        again = claude.messages.create(**request, max_tokens=30)
        assert again.usage.input_tokens + again.usage.cache_read_input_tokens == length
        assert (again.content[0].input, claude.messages.count_tokens(**request).input_tokens) == (arguments, length)

        request = {"model": "any", "tools": [{"type": "function", **tools[0]["function"]}, {"type": "web_search"}]}
        with gpt.responses.stream(**request, input=[question]) as stream:
            (item,) = stream.get_final_response().output
        assert (item.name, json.loads(item.arguments)) == ("f", arguments)
        answered = {"type": "function_call_output", "call_id": item.call_id, "output": result}
        assert gpt.responses.create(**request, input=[question, item, answered]).usage.input_tokens == length


def streamed_and_whole(server, messages, **fields):
    """The message, once the two are seen to agree."""
    (choice,) = ask(server, messages, **fields).json()["choices"]
    events = [line[6:] for line in ask(server, messages, stream=True, **fields).text.split("\n") if line[6:7] == "{"]
    deltas = [choice["delta"] for event in map(json.loads, events) for choice in event["choices"]]
    message = choice["message"]
    for name in "content", "reasoning_content":
        assert "".join(delta.get(name) or "" for delta in deltas) == message.get(name, "")
    arguments = [
        "".join(call["function"].get("arguments", "") for each in side for call in each.get("tool_calls", ()))
        for side in (deltas, [message])
    ]
    assert arguments[0] == arguments[1]
    return message | {"arguments": arguments[0]}


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_copy_of_special_token_text_comes_back_as_it_was_written(corpus, engine):
    template = (corpus / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    thought = ("<think>", "\nsee<", ZERO_WIDTH, "filename>\n", "</think>")
    call = ("<tool_call>", '\n{"name": "f", "arguments": {"a": "<\\u2', f'00bfilename> <{ZERO_WIDTH}x>"}}}}\n')
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    script = (*thought, f"\n\nso{ZERO_WIDTH}<{ZERO_WIDTH}", "filename>.\n", *call, "</tool_call>")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
    with endmark_server(scripted(script, template, user_defined=tags), "-c", 1024, "-t", 1, engine=engine) as server:
        asked = [{"role": "user", "content": 'Copy so\u200bEOS = "<filename>"'}]
        copy = streamed_and_whole(server, asked, tools=tools)
        assert (copy["reasoning_content"].strip(), copy["content"].strip()) == ("see<filename>", "so\u200b<filename>.")
        assert json.loads(copy["arguments"]) == {"a": "<filename> <x>"}
        theirs = [{"name": "f", "input_schema": tools[0]["function"]["parameters"]}]
        said = server.post("/v1/messages", json={"messages": asked, "tools": theirs, "temperature": 0}).json()
        assert said["content"][0]["thinking"].strip() == "see<filename>"
        for own in "<\u200bfilename>", "<\u200bfilename> and <filename>":
            kept = streamed_and_whole(server, [{"role": "user", "content": own}], tools=tools)
            assert json.loads(kept["arguments"]) == {"a": "<\u200bfilename> <\u200bx>"}


def test_a_real_models_copy():
    code = 'EOS = "<filename>"\nx = "a\u200bb"'
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    with endmark_server(converted(SMOL), "-c", 512) as server:
        copy = streamed_and_whole(server, [{"role": "user", "content": f"Repeat this code:\n{code}"}], tools=tools)
    assert copy["content"].startswith(code)


def test_infill_copies_an_extra_file_as_it_was_written():
    model = scripted(("<", ZERO_WIDTH, "/think>"), user_defined=("</think>",), values=FIM)
    body = {"input_prefix": "", "input_suffix": "", "input_extra": [{"text": "</think>"}], "temperature": 0}
    with endmark_server(model, "-c", 512, "-t", 1) as server:
        assert server.post("/infill", json=body).json()["content"] == "</think>"


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
@pytest.mark.parametrize(
    ("template", "refused"),
    [
        (None, {"required", "named", "call", "call with text"}),
        ("Qwen-Qwen2.5-7B-Instruct", set()),
        ("ibm-granite-granite-3.3-2B-Instruct", {"required", "named", "call", "call with text"}),
        ("llama-cpp-deepseek-r1", {"call with text"}),
        ("microsoft-Phi-3.5-mini-instruct", {"required", "named", "call", "call with text", "result"}),
    ],
)
def test_tools_never_vanish(corpus, engine, template, refused):
    tool = {"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    question, result = {"role": "user", "content": "Call f."}, {"role": "tool", "tool_call_id": "1", "content": "ok"}
    requests = {
        "offered": {},
        "required": {"tool_choice": "required"},
        "named": {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        "call": {"messages": [question, {"role": "assistant", "tool_calls": [call]}, result]},
        "call with text": {
            "messages": [question, {"role": "assistant", "content": "So", "tool_calls": [call]}, result]
        },
        "result": {"messages": [question, result]},
    }
    flags = ["--", "--chat-template-file", corpus / "templates" / f"{template}.jinja"] if template else []
    with serving(scripted(), "-c", 2048, *flags, engine=engine) as server:
        replies = {
            name: ask(server, **{"messages": [question], "tools": [tool], "max_tokens": 10} | fields)
            for name, fields in requests.items()
        }
    assert {name: reply.status_code for name, reply in replies.items()} == {
        name: 400 if name in refused else 200 for name in requests
    }
    assert all("--template" in replies[name].text for name in refused)
    if "named" not in refused:  # The model would rather answer in prose, and is not let to end on that.
        assert replies["named"].json()["choices"][0]["finish_reason"] == "length"
