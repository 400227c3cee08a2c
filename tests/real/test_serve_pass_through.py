"""What only the engine's chat route can do, on models whose end the engine does not know: images and reasoning."""

import base64

import pytest

from support.engines import endmark_server
from support.real_models import SMOL_VLM, cached, converted, never_stopping, never_stopping_smol, projector, rewrite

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
        for colour, name in ((255, 0, 0), "Red."), ((0, 0, 255), "Blue."):
            (choice,) = ask(server, about_a_square(colour)).json()["choices"]
            assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (name, "stop")
        endless = ask(server, about_a_square(colour), ignore_eos=True, max_tokens=6).json()
        assert endless["usage"]["completion_tokens"] == 6
        refusal = ask(server, about_a_square(colour), min_tokens=3)
        assert (refusal.status_code, "min_tokens cannot be combined with image" in refusal.text) == (400, True)


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_reasoning(engine):
    """SmolLM2 does not reason, but it follows examples that do."""
    change = {"tokenizer.chat_template": lambda _: THINKS}
    model = cached("smol-thinks", lambda target: rewrite(never_stopping_smol(), target, change))
    messages = []
    for country, city in ("Italy", "Rome"), ("Spain", "Madrid"), ("Japan", "Tokyo"), ("France", None):
        messages.append({"role": "user", "content": f"What is the capital of {country}?"})
        messages.append({"role": "assistant", "reasoning_content": f"I know {country}.", "content": city})
    with endmark_server(model, "-c", 512, engine=engine) as server:
        (choice,) = ask(server, messages[:-1]).json()["choices"]
        thought, answer = choice["message"]["reasoning_content"], choice["message"]["content"]
        assert (thought.strip(), answer, choice["finish_reason"]) == ("I know France.", "Paris", "stop")
        assert ask(server, messages[:-1], min_tokens=2).status_code == 400
        (choice,) = ask(server, messages[:-1], min_tokens=2, reasoning_format="none").json()["choices"]
        assert choice["message"]["content"] == "<think>\nI know France.\n</think>\n\nParis"
