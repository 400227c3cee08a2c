"""`tokens`, and the ids in `verify`, on a real engine with real vocabularies."""

import json

import pytest

import endmark
from endmark.formats.gguf.values import string
from support import sweep
from support.command import assert_refused, run, run_json
from support.engines import engine_choice, llama_server
from support.real_models import MINILM, SMOL, editable_copy, tokenizer_of, without_weights
from support.spoiling import Original, strings

_, ON_PATH = engine_choice("b9222")
CHAT = [{"role": "user", "content": "it's (see)"}]


@pytest.fixture
def without_pre(tmp_path):
    return Original(sweep.shrunk(SMOL)).write(tmp_path / "model.gguf", pre=string("default"))


def tokens(*arguments, **options):
    result = run("tokens", *arguments, "-t", 1, "--format", "json", env=ON_PATH, **options)
    return result.returncode, json.loads(result.stdout)


def test_a_text_beside_the_sources(without_pre):
    status, found = tokens(without_pre, "it's (see)", "--source", tokenizer_of(SMOL))
    assert (status, found["source"]) == (1, [269, 506, 365, 4009, 25])
    assert [found["pieces"][str(token)] for token in found["engine"]] == ["it", "'", "s", " ", "(", "see", ")"]
    lines = run("tokens", without_pre, "it's (see)", "--source", tokenizer_of(SMOL), env=ON_PATH).stdout.splitlines()
    assert [line.startswith(">") for line in lines[1:-1]] == [False, True, True, True, True, False, False]


def test_without_a_source_an_embedders_text_gets_its_special_tokens():
    status, found = tokens(sweep.shrunk(MINILM), "Hello")
    assert (status, found["engine"], found["source"]) == (0, [101, 7592, 102], None)


def test_a_chat(tmp_path):
    status, found = tokens(sweep.shrunk(SMOL), "--chat", "-", "--source", tokenizer_of(SMOL), input=json.dumps(CHAT))
    assert (status, found["engine"]) == (0, found["source"])
    assert "".join(found["pieces"][str(token)] for token in found["engine"]).endswith("<|im_start|>assistant\n")
    (tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT}), encoding="utf-8-sig")
    other = editable_copy(SMOL, tmp_path / "source", tokenizer_config={"chat_template": "{{ messages[0].content }}"})
    status, found = tokens(sweep.shrunk(SMOL), "--chat", tmp_path / "chat.json", "--source", without_weights(other))
    assert (status, found["source"]) == (1, [269, 506, 365, 4009, 25])


def test_unusable_calls():
    assert_refused(run("tokens", "model.gguf"), "either TEXT or --chat")
    assert_refused(run("tokens", "model.gguf", "--chat", "-", input="[1]"), "a list of messages")
    assert_refused(run("tokens", sweep.shrunk(MINILM), "--chat", "-", input=json.dumps(CHAT)), "a model that generates")


def test_verify_compares_id_for_id(without_pre):
    def statuses(model):
        checks = run_json(
            "verify", model, "--source", tokenizer_of(SMOL), "-t", 1, "--max-tokens", 1, "-c", 64, env=ON_PATH
        )["checks"]
        return [check["status"] for check in checks if check["name"] in ("ids", "ids-hard-texts")]

    assert (statuses(sweep.shrunk(SMOL)), statuses(without_pre)) == (["pass", "pass"], ["fail", "fail"])


def test_infill_works_once_its_keys_are_written(tmp_path):
    original = Original(sweep.shrunk(SMOL))
    renamed = {5: b"<[fim-prefix]>", 6: b"<[fim-suffix]>", 7: b"<[fim-middle]>"}
    texts = [renamed.get(token, text) for token, text in enumerate(original["tokens"].data)]
    model = original.write(tmp_path / "model.gguf", tokens=strings(texts))
    statuses = []
    for path in model, endmark.fix(model, output=tmp_path / "fixed.gguf").output:
        with llama_server(path, "-t", 1) as server:
            body = {"input_prefix": "a", "input_suffix": "c", "n_predict": 1}
            statuses.append(server.post("/infill", json=body).status_code)
    assert statuses == [501, 200]
