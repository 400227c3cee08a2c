"""What `endmark serve` tells the engine that it starts, and how it finds its model in one that runs."""

import shutil
from types import SimpleNamespace

import pytest

from endmark.backends.embedded import Embedded
from endmark.errors import WrongResults
from endmark.locate.loader import load_one
from endmark.serve.requests import Chat
from support.command import assert_refused, run
from support.engines import endmark_server, free_port, llama_cpp, running
from support.ollama import write_ollama_model
from support.scripted import TYPES, scripted
from support.sessions import in_session
from support.templates import DROPS_LATE_SYSTEM, REFUSES_LATE_SYSTEM
from support.warm import serving

HELLO = [{"role": "user", "content": "Hello"}]
ANSWER = "The capital of France is Paris."
OPEN_GRAMMAR = "root ::= [A-Za-z .,\\n]+"


async def answer(session, **fields):
    reply = await session.service.chat(Chat(messages=HELLO, max_tokens=20, temperature=0, **fields))
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("engine", ["embedded", "b9222", "b5649"])
def test_ids_pre_and_the_template_are_fixed_without_a_copy(engine, tmp_path, monkeypatch, cache):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}, é\n{{ m.content }}<|fertig|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant, é\n{% endif %}"
    )

    async def use(session):
        running = session.served.engine
        rendered = await running.client.call("/apply-template", {"messages": HELLO})
        (ids,) = await running.tokenize(["it's (see)"], parse_special=False)
        return (
            rendered["prompt"].strip().removeprefix("<|im_start|>"),
            len(ids),
            await answer(session, grammar=OPEN_GRAMMAR),
        )

    model = scripted(values={"tokenizer.ggml.pre": "default"})
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8")
    found = in_session(model, engine, monkeypatch, use, str(tmp_path / "chat.jinja"))
    assert found == ("user, é\nHello<|fertig|>\n<|im_start|>assistant, é", 5, (ANSWER, "stop"))
    assert not cache.exists()


def test_token_types_are_fixed_in_one_cached_copy(tmp_path, monkeypatch, cache):
    types = load_one(scripted(), None, None, None).loaded.metadata.vocabulary.types
    model = tmp_path / "m.gguf"
    shutil.copy(scripted(values={TYPES: [types[0], 1, 1, *types[3:]]}), model)
    before = model.read_bytes()

    async def use(session):
        assert await session.served.engine.tokenize(["<|im_start|><|fertig|>"], parse_special=True) == [[1, 2]]
        assert (session.served.name, await answer(session)) == ("m.gguf", (ANSWER, "stop"))
        (copy,) = cache.rglob("*.gguf")
        return copy, copy.stat().st_mtime_ns

    first = in_session(model, "embedded", monkeypatch, use)
    assert (in_session(model, "b9222", monkeypatch, use), model.read_bytes()) == (first, before)
    model.write_bytes(before)
    assert in_session(model, "embedded", monkeypatch, use) != first


def test_an_engine_without_flags_or_a_cache_stops_on_text(monkeypatch, cache, caplog):
    async def use(session):
        return session.served.prints_special, await answer(session), await answer(session, min_tokens=1)

    monkeypatch.setattr(Embedded, "takes_flags", lambda: False)
    cache.write_text("in the way")
    assert in_session(scripted(), "embedded", monkeypatch, use) == (True, (ANSWER, "stop"), (ANSWER, "stop"))
    assert "stays uncorrected" in caplog.text
    with pytest.raises(WrongResults, match=r"tokenizer\.ggml\.pre.* stays uncorrected"):
        in_session(scripted(values={"tokenizer.ggml.pre": "default"}), "embedded", monkeypatch, use)


def test_a_template_that_would_drop_a_message_is_made_lenient_unasked():
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Mind it."}, *HELLO]
    with serving(scripted(template=DROPS_LATE_SYSTEM), "-c", 256) as server:
        assert "Mind it." in server.post("/apply-template", json={"messages": messages}).json()["prompt"]


def test_a_template_that_would_refuse_a_message_is_named_in_the_log():
    with serving(scripted(template=REFUSES_LATE_SYSTEM), "-c", 256) as server:
        assert "an agent's requests may fail without --lenient: the chat template raises on" in server.log()


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_flags_after_two_dashes_reach_the_engine(engine):
    with endmark_server(scripted(), "-t", 1, "--", "--top-k", 7, "-c", 768, "-np", 3, engine=engine) as server:
        props = server.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["params"]["top_k"], settings["n_ctx"], props["total_slots"]) == (7, 256, 3)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--", "--no-such-flag"], "--no-such-flag"),
        (["--", "--api_key", "k"], "endmark sets"),
        (["other.gguf"], "unrecognized argument"),
        (["--lenient", "--upstream", "http://127.0.0.1:1"], "--lenient cannot be combined with --upstream"),
        (["--template", "chat.jinja", "--upstream", "http://127.0.0.1:1"], "--template cannot be combined with"),
    ],
)
def test_flags_that_are_refused(words, said, tmp_path):
    (tmp_path / "chat.jinja").write_text(DROPS_LATE_SYSTEM, encoding="utf-8")
    backend = "upstream" if "--upstream" in words else "embedded"
    assert_refused(run("serve", scripted(), "--port", free_port(), "--backend", backend, *words, cwd=tmp_path), said)


def test_a_router_upstream(tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(scripted(("No", ".")), tmp_path / "models" / "another.gguf")
    ours, port = shutil.copy(scripted(), tmp_path / "models" / "ours.gguf"), free_port()
    command = [llama_cpp() / "bin" / "llama-server", "--models-dir", tmp_path / "models", "--port", port]
    with running([*command, "--host", "127.0.0.1", "-c", 256, "-t", 1], port) as router:
        assert_refused(run("serve", scripted(), "--port", free_port(), "--upstream", router.url), "--upstream-model")
        for model, naming in (ours, []), (scripted(), ["--upstream-model", "ours"]):
            with endmark_server(model, "--upstream", router.url, *naming) as server:
                for fields in {}, {"ignore_eos": True, "max_tokens": 7}:
                    reply = server.post("/v1/chat/completions", json={"messages": HELLO, "model": "another"} | fields)
                    assert reply.json()["choices"][0]["message"]["content"] == ANSWER
        assert [entry["status"]["value"] for entry in router.get("/models").json()["data"]] == ["unloaded", "loaded"]


def test_an_ollama_model_brings_its_system_message_and_stops(tmp_path):
    blob = SimpleNamespace(write=lambda _: scripted())
    write_ollama_model(tmp_path, "m", blob, system="Be brief.", params={"stop": ["<|im_start|>", " is"]})
    with endmark_server("ollama:m", "-c", 512, "-t", 1, env={"OLLAMA_MODELS": str(tmp_path)}) as server:
        for messages, system in (HELLO, "Be brief."), ([{"role": "system", "content": "Mine."}, *HELLO], "Mine."):
            prompt = server.post("/apply-template", json={"messages": messages}).json()["prompt"]
            assert prompt.startswith(f"<|im_start|>system\n{system}<|fertig|>\n<|im_start|>user")
        for fields, text in (
            ({}, "The capital of France"),
            ({"grammar": OPEN_GRAMMAR}, "The capital of France"),
            ({"logit_bias": {"1": 100}}, ""),
        ):
            (choice,) = server.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 20} | fields).json()[
                "choices"
            ]
            assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
