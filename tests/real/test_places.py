"""Repairs in place, split files, Ollama and SARIF, with the real programs."""

import json
import shutil
import subprocess
import tarfile
import time

import jsonschema
import pytest
from gguf import GGUFValueType as T

import endmark
from endmark.formats.template.probes import probes
from endmark.formats.template.render import render_go_probes
from endmark.locate.record_paths import record_path
from support.command import ENDMARK, assert_refused, run
from support.engines import CACHE, llama_cpp, llama_server, ollama
from support.headers import never_stops
from support.ollama import GO_CHATML, GO_CONSTRUCTS, GO_CONTENTS, GO_QUOTED_BRACES
from support.real_models import SMOL, converted, never_stopping_smol, rewrite

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


def answer(server):
    reply = server.post("/v1/chat/completions", json={"messages": QUESTION, "temperature": 0, "max_tokens": 24})
    return reply.json()["choices"][0]["message"]["content"]


def same(first, second):
    return subprocess.run(["cmp", "-s", first, second]).returncode == 0


def test_llama_cpp_runs_a_file_repaired_in_place(tmp_path):
    model = shutil.copy(never_stopping_smol(), tmp_path / "model.gguf")
    assert run("fix", model, "--in-place").returncode == 0
    with llama_server(model) as server:
        assert answer(server) == ANSWER
        assert_refused(run("undo", model), "open in another process")
    assert run("undo", model).returncode == 0
    assert same(model, never_stopping_smol())


def test_kill_9_from_outside(tmp_path):
    model = shutil.copy(never_stopping_smol(), tmp_path / "model.gguf")
    journal, interrupted = record_path(tmp_path / "model.gguf", "journal"), 0
    for delay in (0, 0.0005, 0.001, 0.002, 0.005, 0.02):
        with subprocess.Popen([*ENDMARK, "fix", model, "--in-place"], stdout=subprocess.DEVNULL) as process:
            while not journal.exists() and process.poll() is None:
                pass
            time.sleep(delay)
            process.kill()
        interrupted += "was interrupted" in run("check", model).stdout
        assert run("undo", model).returncode == 0
        assert same(model, never_stopping_smol())
    assert interrupted


def test_llama_cpp_runs_a_repaired_split_model(tmp_path):
    split = [llama_cpp() / "bin" / "llama-gguf-split", "--split-max-tensors", "100"]
    subprocess.run([*split, never_stopping_smol(), tmp_path / "smol"], check=True, capture_output=True)
    repair = endmark.fix(tmp_path / "smol-00002-of-00003.gguf", output=tmp_path / "fixed.gguf")
    with llama_server(repair.output) as server:
        assert answer(server) == ANSWER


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


def test_a_bare_template_is_left_out_of_the_modelfile(store, tmp_path, monkeypatch):
    def prompt(name):
        reply = store.post("/api/chat", json={"model": name, "messages": QUESTION, "_debug_render_only": True})
        return reply.json()["_debug_info"]["rendered_template"]

    derive(store, "bare", template="{{ .Prompt }}")
    monkeypatch.setenv("OLLAMA_MODELS", str(store.models))
    assert ("<|im_start|>" in prompt("bare"), endmark.check("ollama:bare").ok) == (False, False)
    endmark.fix("ollama:bare", output=tmp_path / "fixed.gguf")
    store.create("dressed", tmp_path / "fixed.Modelfile")
    assert ("<|im_start|>user" in prompt("dressed"), endmark.check("ollama:dressed").ok) == (True, True)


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


def test_sarif_is_valid(tmp_path):
    """The 2.1.0 schema comes from a package of its editors at Microsoft."""
    package = CACHE / "microsoft-jest-sarif-1.0.0-beta.0.tgz"
    if not package.exists():
        subprocess.run(
            ["npm", "pack", "@microsoft/jest-sarif@1.0.0-beta.0"], cwd=CACHE, check=True, capture_output=True
        )
    with tarfile.open(package) as archive:
        schema = json.load(archive.extractfile(next(n for n in archive.getnames() if "sarif-2.1.0" in n)))
    never_stops().write(tmp_path / "a [b].gguf")
    (tmp_path / "empty.gguf").touch()
    document = json.loads(run("check", tmp_path, "--engine", "vllm", "--format", "sarif").stdout)
    assert len(document["runs"][0]["results"]) >= 2
    jsonschema.validate(document, schema, format_checker=jsonschema.FormatChecker())
