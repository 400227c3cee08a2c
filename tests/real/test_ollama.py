"""Ollama's store, Modelfiles and templates, with the real program."""

import json
from contextlib import suppress

import pytest
from gguf import GGUFValueType as T
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

import endmark
from endmark.formats.template.probes import probes
from endmark.formats.template.render import render_go_probes
from support.agent_chats import TOOLS, public_templates, request
from support.bench import found
from support.command import run
from support.engines import ollama
from support.headers import CONTROL
from support.ollama import GO_CHATML, GO_CONSTRUCTS, GO_CONTENTS, GO_QUOTED_BRACES
from support.real_models import SMOL, converted, never_stopping_smol, rewrite
from support.runnable import runnable
from support.spelled_vocabulary import model_of
from support.tiny_models import write_tiny_nomic

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def ask(server, name):
    reply = server.post("/api/chat", json={"model": name, "messages": QUESTION, "stream": False})
    return reply.json()["message"]["content"]


def create(server, folder, name, model, *lines):
    settings = [
        f"FROM {model}",
        f'TEMPLATE """{GO_CHATML}"""',
        "PARAMETER temperature 0",
        "PARAMETER num_predict 24",
        "PARAMETER repeat_penalty 1",
    ]
    settings += ["SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"]
    (folder / "Modelfile").write_text("\n".join([*settings, *lines]))
    server.create(name, folder / "Modelfile")


def test_ollama(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    with ollama(tmp_path) as server:
        create(server, tmp_path, "broken", never_stopping_smol(), 'PARAMETER stop "never said"', "LICENSE free")
        assert ask(server, "broken").startswith(f"{ANSWER}<|fertig|>")
        assert run("check", "ollama:broken").returncode == 1
        assert run("fix", "ollama:broken", "-o", tmp_path / "fixed.gguf").returncode == 0
        server.create("fixed", tmp_path / "fixed.Modelfile")
        assert (ask(server, "fixed"), run("check", "ollama:fixed").returncode) == (ANSWER, 0)
        shown = [server.post("/api/show", json={"model": name}).json() for name in ("broken", "fixed")]
        kept = [(s["template"], s["license"], sorted(s["parameters"].splitlines())) for s in shown]
        assert kept[0] == kept[1]

        create(server, tmp_path, "covered", never_stopping_smol(), "PARAMETER stop <|fertig|>")
        assert (ask(server, "covered"), run("check", "ollama:covered").returncode) == (ANSWER, 0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A server with the model `base`, from which the API makes others at no cost."""
    home = tmp_path_factory.mktemp("ollama")
    with ollama(home) as server:
        (home / "Modelfile").write_text(f"FROM {converted(SMOL, 'q8_0')}")
        server.create("base", home / "Modelfile")
        server.models = home / "models"
        yield server


def derive(store, name, **layers):
    store.post("/api/create", json={"model": name, "from": "base", "stream": False, **layers}).raise_for_status()


@pytest.mark.parametrize("template", [GO_QUOTED_BRACES, GO_CONTENTS + "|".join(GO_CONSTRUCTS)], ids=["chat", "go"])
def test_go_templates_render_as_in_ollama(store, template):
    derive(store, "rendered", template=template)
    ours = render_go_probes(template).outputs
    assert {"prompt", "answer", "dialogue", *(["reasoning", "call"] if ".Tools" in template else [])} <= ours.keys()
    for probe in probes():
        if probe["name"] in ours:
            chat = {key: probe["contexts"][0].get(key) for key in ("messages", "tools")}
            reply = store.post("/api/chat", json={"model": "rendered", "_debug_render_only": True, **chat})
            assert reply.json()["_debug_info"]["rendered_template"] == ours[probe["name"]], probe["name"]


def prompt(server, name, messages=QUESTION, **fields):
    reply = server.post("/api/chat", json={"model": name, "messages": messages, "_debug_render_only": True, **fields})
    return reply.json()["_debug_info"]["rendered_template"] if reply.is_success else reply.json()["error"]


def test_a_bare_template_is_replaced(store, tmp_path, monkeypatch):
    derive(store, "bare", template="{{ .Prompt }}", parameters={"temperature": 0, "repeat_penalty": 1})
    monkeypatch.setenv("OLLAMA_MODELS", str(store.models))
    assert ("<|im_start|>" in prompt(store, "bare"), endmark.check("ollama:bare").ok) == (False, False)
    endmark.fix("ollama:bare", output=tmp_path / "fixed.gguf")
    store.create("dressed", tmp_path / "fixed.Modelfile")
    assert (ask(store, "dressed"), found(endmark.check("ollama:dressed"), "error", "warning")) == (ANSWER, {})
    assert "named SmolLM" in prompt(store, "dressed")


def test_the_go_template_for_each_public_template(store, corpus, tmp_path, monkeypatch):
    """Ollama's prompt must be the one that transformers renders today, for chats that are no probes."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store.models))
    variables = {"bos_token": "<|some-bos|>", "eos_token": "<|some-eos|>", "add_generation_prompt": True}
    written, refused = [], []
    for name, template in public_templates(corpus).items():
        (tmp_path / "Modelfile").write_text(f"FROM {runnable(model_of(template, CONTROL)).write(tmp_path / 'in.gguf')}")
        store.create("plain", tmp_path / "Modelfile")
        if name == "Qwen-Qwen2.5-7B-Instruct":
            assert prompt(store, "plain") == QUESTION[0]["content"]
            assert found(endmark.check("ollama:plain"), "error")["template-missing"] == "error"
        repair = endmark.fix("ollama:plain", template="gguf", output=tmp_path / "out.gguf", force=True)
        if not any("whose TEMPLATE" in edit for edit in repair.edits):
            assert not repair.after.ok, name
            refused.append(name)
            continue
        store.create("fixed", tmp_path / "out.Modelfile")
        report = endmark.check("ollama:fixed")
        assert (report.ok, repair.after.ok, "template-differs" in found(report, "warning")) == (True, True, False), name
        added = "<|some-bos|>" if endmark.show("ollama:fixed").contract.prefix else ""
        for chat in "U", "SU", "UAVAU", "SUAVAU":
            messages = request(chat)["messages"]
            with suppress(TemplateError, TypeError):  # Some take no system message, or need tools or other variables.
                expected = render_jinja_template([messages], chat_template=template, **variables)[0][0]
                assert prompt(store, "fixed", messages, truncate=False) == expected.removeprefix(added), (name, chat)
        if name == "Qwen-Qwen2.5-7B-Instruct":
            assert "does not support tools" in prompt(store, "fixed", tools=TOOLS)
            assert found(report, "warning")["template-ignores-tools"] == "warning"
        written.append(name)
    print(f"written for {len(written)}, and not for {refused}")
    assert len(written) >= 40


def test_it_does_not_lowercase_for_nomic_bert(store, tmp_path, monkeypatch):
    (tmp_path / "Modelfile").write_text(f"FROM {write_tiny_nomic(tmp_path / 'nomic.gguf')}")
    store.create("nomic", tmp_path / "Modelfile")
    texts = ["RED APPLE", "BLUE SKY", "red apple", "blue sky"]
    vectors = store.post("/api/embed", json={"model": "nomic", "input": texts}).json()["embeddings"]
    assert (vectors[0] == vectors[1], vectors[2] == vectors[3]) == (True, False)
    monkeypatch.setenv("OLLAMA_MODELS", str(store.models))
    assert found(endmark.check("ollama:nomic"), "error") == {"tokenizer-normalizer": "error"}


def test_a_modelfile_gives_back_every_layer(store, tmp_path, monkeypatch):
    def layers(name):
        manifest = json.loads((store.models / "manifests/registry.ollama.ai/library" / name / "latest").read_text())
        return sorted((layer["mediaType"], layer["digest"]) for layer in manifest["layers"])

    messages = [*QUESTION, {"role": "assistant", "content": ""}, {"role": "tool", "content": 'Paris: "yes"\n'}]
    texts = {"system": ' Say "hi"\n\tthen stop. ', "license": ["One.\r\nTwo.\r\n", "© Müller"]}
    parameters = {"stop": ["\n\n", '"'], "min_p": 0.00001, "seed": 12345678}
    derive(
        store,
        "rich",
        template=GO_CHATML.replace("<|fertig|>", '<|im_end|>{{ "}}" }}'),
        messages=messages,
        parameters=parameters,
        **texts,
    )
    monkeypatch.setenv("OLLAMA_MODELS", str(store.models))
    endmark.fix("ollama:rich", output=tmp_path / "fixed.gguf", overrides={"pad": 1})
    store.create("again", tmp_path / "fixed.Modelfile")
    changed = {kind for kind, _ in set(layers("rich")) ^ set(layers("again"))}
    assert (changed, len(layers("again"))) == ({"application/vnd.ollama.image.model"}, 7)


@pytest.mark.parametrize(
    ("key", "typed", "stops"),
    [("eot_token_id", (2, T.UINT32), False), ("eos_token_ids", ([0, 2], T.ARRAY, T.INT32), True)],
)
def test_ollamas_own_runner_reads_the_list_and_not_the_eot(tmp_path, key, typed, stops):
    model = rewrite(never_stopping_smol(), tmp_path / "model.gguf", add={f"tokenizer.ggml.{key}": typed})
    with ollama(tmp_path, OLLAMA_NEW_ENGINE="1") as server:
        create(server, tmp_path, "model", model)
        assert ("<|fertig|>" not in ask(server, "model")) == stops
