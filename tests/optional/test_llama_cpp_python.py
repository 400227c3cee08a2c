"""The llama-cpp-python profile, its advice, and the newest llama.cpp's table, against the real library."""

import json
import shutil
import subprocess

import endmark
from endmark.engines.llama_cpp.builds import NEWEST
from support.engines import CACHE, vocabulary_oracle
from support.profiles import compare, compare_generated
from support.real_models import SMOL, converted, llama_cpp_sources, never_stopping_smol, rewrite

ENVIRONMENT = CACHE / "llama-cpp-python"
SCRIPT = """
import json, sys, llama_cpp
llm = llama_cpp.Llama(sys.argv[1], verbose=False)
def prompt_of(reply):
    return llm.input_ids[:reply["usage"]["prompt_tokens"]].tolist()
question = [{"role": "user", "content": "What is the capital of France?"}]
chat = llm.create_chat_completion(question, max_tokens=12, temperature=0, repeat_penalty=1)
seen = {"tokens": chat["usage"]["completion_tokens"], "chat": prompt_of(chat)}
print(json.dumps(seen | {"raw": prompt_of(llm("a", max_tokens=1))}))
"""
CHOSEN = {"engines": ["llama-cpp-python"]}


def observe(model):
    return json.loads(subprocess.check_output([ENVIRONMENT / "bin" / "python", "-c", SCRIPT, model]))


def test_the_newest_builds_table(tmp_path):
    for folder in "include", "ggml/include":
        shutil.copytree(llama_cpp_sources() / folder, tmp_path / "include", dirs_exist_ok=True)
    oracle = vocabulary_oracle(tmp_path / "include", next(ENVIRONMENT.glob("lib/*/site-packages/llama_cpp/lib")))
    compare_generated(tmp_path, "llama.cpp", NEWEST, oracle)
    for path in (llama_cpp_sources() / "models").glob("*.gguf"):
        assert compare(path, "llama.cpp", NEWEST, oracle), path.name


def test_it_stops_after_the_repair(tmp_path):
    assert observe(never_stopping_smol())["tokens"] > 8
    assert observe(endmark.fix(never_stopping_smol(), output=tmp_path / "fixed.gguf", **CHOSEN).output)["tokens"] == 7


def test_it_appends_a_separator_and_adds_no_bos_to_a_chat(tmp_path):
    change = {"tokenizer.ggml.add_bos_token": lambda _: True, "tokenizer.ggml.bos_token_id": lambda _: 3}
    model = rewrite(converted(SMOL), tmp_path / "m.gguf", change, {"tokenizer.ggml.seperator_token_id": (5, 4)})
    seen, applied = observe(model), endmark.show(model).engines["llama-cpp-python"]
    assert (seen["raw"][:1], seen["raw"][2:], seen["chat"][0]) == (list(applied.prefix), list(applied.suffix), 1)
    assert [finding.rule for finding in endmark.check(model, **CHOSEN).findings] == [
        "suffix-unwanted",
        "prefix-missing",
    ]
    assert observe(endmark.fix(model, output=tmp_path / "fixed.gguf", **CHOSEN).output)["raw"] == seen["raw"][:2]
