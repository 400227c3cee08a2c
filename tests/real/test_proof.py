"""`verify` against real engines, and transformers with the contract."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import endmark
from support import real_models
from support.command import checks, failed, run
from support.engines import endmark_server, engine_choice
from support.headers import chatml
from support.real_models import MINILM, MS_MARCO, SMOL, cached, converted, never_stopping_smol, rewrite
from support.scripted import scripted
from support.tiny_models import write_tiny

EMBEDDED = ("--backend", "embedded")
SHORT = (*EMBEDDED, "-c", 128)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "cache"))


def test_a_healthy_model_verifies():
    assert {check["status"] for check in checks("verify", converted(SMOL), *EMBEDDED).values()} == {"pass"}


def test_verify_names_the_models_stop_token_without_any_evidence(tmp_path):
    model = cached("smol-no-template", lambda to: rewrite(never_stopping_smol(), to, {"tokenizer.chat_template": None}))
    assert endmark.check(model).ok
    found = checks("verify", model, *EMBEDDED)
    assert failed(found) == {"answers-end"}
    command = shlex.split(found["answers-end"]["detail"].partition("repair it with: endmark")[2])
    assert run(*command, cwd=tmp_path).returncode == 0
    assert 2 in endmark.show(tmp_path / "fixed.gguf").engines["llama.cpp"].stop


def test_frozen_weights_get_no_metadata_fix(tmp_path):
    model = write_tiny(tmp_path / "tiny.gguf", "qwen3", "Untrained")
    found = checks("verify", model, *EMBEDDED)
    assert (failed(found), "may need training" in found["answers-end"]["detail"]) == ({"answers-end"}, True)
    assert (endmark.fix(model).edits, "--set" in found["answers-end"]["detail"]) == ((), False)


def test_verify_compares_chats_with_the_source(tmp_path):
    model, template = converted(SMOL, "q8_0"), AutoTokenizer.from_pretrained(SMOL).chat_template
    blank = {"tokenizer.chat_template": lambda _: template.replace("assistant\n'", "assistant\n '")}
    changed = rewrite(model, tmp_path / "changed.gguf", blank)
    result = run(
        "verify",
        model,
        changed,
        tmp_path / "no.gguf",
        "--source",
        SMOL,
        "--format",
        "json",
        *EMBEDDED,
        "-c",
        100,
        "--max-tokens",
        24,
    )
    found = {(check["model"], check["name"]): check["status"] for check in json.loads(result.stdout)["checks"]}
    assert {status for (name, _), status in found.items() if name == str(model)} <= {"pass", "skip"}
    assert (found[str(model), "chats"], found[str(changed), "chats"], result.returncode) == ("pass", "fail", 2)


@pytest.mark.parametrize(
    ("recipe", "healthy"),
    [
        ({"values": {"tokenizer.ggml.eot_token_id": 2}}, True),
        ({}, False),
        (
            {"values": {"tokenizer.ggml.eos_token_id": 2}, "template": chatml("<|eot_id|>", "<|start_header_id|>")},
            False,
        ),
    ],
    ids=["healthy", "never stops", "foreign template"],
)
def test_check_serve_and_verify_give_one_verdict(tmp_path, recipe, healthy):
    model = scripted(**recipe)
    with (tmp_path / "log").open("w") as log, endmark_server(model, "-c", 512, stderr=log):
        pass
    by_serve = not re.search("corrected in the engine|does not fix", (tmp_path / "log").read_text())
    assert endmark.check(model).ok == by_serve == (run("verify", model, *EMBEDDED).returncode == 0) == healthy


def test_the_reference_honours_bidirectional_attention(tmp_path):
    source = real_models.last_token_source(tmp_path / "source", config={"is_causal": False})
    lost = endmark.fix(real_models.last_token_smol(), overrides={"add_eos": True}, output=tmp_path / "lost.gguf").output
    assert "reference" in failed(checks("verify", lost, "--source", source, *SHORT))
    endmark.fix(lost, source=source, in_place=True)
    assert failed(checks("verify", lost, "--source", source, *SHORT)) == set()


def test_fix_verify_shows_both_sides(tmp_path):
    result = run("fix", scripted(), "-o", tmp_path / "fixed.gguf", "--verify", *EMBEDDED)
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert (result.returncode, ["stop-set", "fail", "pass"] in rows, ["answers-end", "fail", "pass"] in rows) == (
        0,
        True,
        True,
    )


def test_verify_an_embedder_without_its_suffix(tmp_path):
    source = ("--source", real_models.last_token_source(tmp_path / "source"))
    assert {"wrapping", "vectors"} <= failed(checks("verify", real_models.last_token_smol(), *source, *SHORT))
    run("fix", real_models.last_token_smol(), *source, "-o", tmp_path / "fixed.gguf")
    assert failed(checks("verify", tmp_path / "fixed.gguf", *source, *SHORT)) == set()


def test_verify_against_sentence_transformers():
    assert failed(checks("verify", converted(MINILM), *EMBEDDED)) == set()
    found = checks("verify", converted(MINILM), "--source", MINILM, *EMBEDDED)
    print(">>", found)
    assert (found["reference"]["status"], found["reference-long-input"]["status"]) == ("pass", "fail")
    assert found["reference-long-input"]["detail"].endswith(f"serve {converted(MINILM)} --source {MINILM}")
    assert {"scores", "reference"} <= failed(checks("verify", converted(MS_MARCO), "--source", MS_MARCO, *EMBEDDED))


def test_verify_exceeds_the_sources_maximum_length_on_an_old_build(tmp_path):
    source = real_models.editable_copy(MINILM, tmp_path / "source", sentence_bert_config={"max_seq_length": 384})
    found = checks("verify", converted(MINILM), "--source", source, env=engine_choice("b5649")[1])
    assert failed(found) - {"reference-other-scripts"} == {"reference-long-input"}
    assert checks("verify", converted(MS_MARCO), env=engine_choice("b5649")[1])["loads"]["status"] == "pass"


def test_transformers_generates_by_the_contract(tmp_path):
    broken = shutil.copy(never_stopping_smol(), tmp_path / "model.gguf")
    network = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    tokenizer, generation = endmark.for_transformers(broken)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    plain = network.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :].tolist()
    fixed = network.generate(**inputs, max_new_tokens=12, generation_config=generation)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert (plain[7], len(plain) > 8) == (2, True)
    assert tokenizer.decode(fixed) == "The capital of France is Paris.<|fertig|>"


def test_an_exported_template_renders_as_before(tmp_path):
    template = (
        "\n {% macro end() %}{{ eos_token }}{% endmacro %}{% for m in messages %}{{ m.content }}{{ end() }}{% endfor %}"
    )
    settings = {"eos_token": "<|endoftext|>", "chat_template": template}
    source = real_models.editable_copy(SMOL, tmp_path / "source", tokenizer_config=settings)
    before, (after, generation) = (
        AutoTokenizer.from_pretrained(source),
        endmark.for_transformers(converted(SMOL), source=source),
    )
    assert (before.eos_token_id, after.eos_token_id, generation.eos_token_id) == (0, 2, [2, 0])
    assert after.apply_chat_template(QUESTION, tokenize=False) == before.apply_chat_template(QUESTION, tokenize=False)
    assert np.array_equal(after("a <|im_end|> 1").input_ids, before("a <|im_end|> 1").input_ids)
