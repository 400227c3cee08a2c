"""Real source folders, before and after `fix`, in transformers and through llama.cpp's converter."""

import shlex

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import endmark
from support import real_models
from support.bench import without_agent_notes
from support.command import run
from support.engines import llama_server
from support.headers import read_values
from support.real_models import FOLDER_FAULTS, convert, never_stopping_folder, snapshot
from support.scripted import ANSWER, TEMPLATE, scripted

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
HEALTHY = ("SMOL", "SMOL_VLM", "MINILM", "E5", "MS_MARCO", "MULTILINGUAL", "XLM_R", "ROBERTA", "FLAN")


def generate(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :])


def answer(model, *flags):
    with llama_server(model, *flags) as server:
        reply = server.post("/v1/chat/completions", json={"messages": CHAT, "temperature": 0, "max_tokens": 24})
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_folder_draws_no_error(name):
    assert endmark.check(snapshot(getattr(real_models, name))).ok


@pytest.mark.parametrize("fault", FOLDER_FAULTS)
def test_transformers_runs_on_before_the_repair_and_stops_after_it(tmp_path, fault):
    folder, whole = never_stopping_folder(tmp_path / "model", fault), "The capital of France is Paris.<|im_end|>"
    assert generate(folder).removeprefix(whole)[0] == "\n"
    assert not endmark.check(folder, engines=["transformers"]).ok
    assert run("fix", folder, "--in-place").returncode == 0
    assert generate(folder) == whole


def test_a_repaired_folder_converts_to_a_healthy_file(tmp_path):
    fixed = endmark.fix(never_stopping_folder(tmp_path / "model"), output=tmp_path / "fixed")
    assert not [finding for finding in without_agent_notes(fixed.after) if "llama.cpp" in finding.engines]
    # In Q8_0 the processor's rounding decides whether the model adds a second sentence.
    model = convert(fixed.output, tmp_path / "fixed.gguf", "--outtype", "f32")
    assert (endmark.check(model, source=fixed.output).ok, answer(model)) == (True, "The capital of France is Paris.")


def test_the_printed_launch_flags_cure_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "with a blank"))
    (template := tmp_path / "mine.jinja").write_text(read_values(scripted())[TEMPLATE][1])
    broken = scripted(template="{{ raise_exception('no') }}")
    flags = shlex.split(run("fix", broken, "--template", template).stdout.partition("llama.cpp with:")[2])
    assert (flags[::2], answer(broken, *flags)) == (["--override-kv", "--chat-template-file"], "".join(ANSWER))
