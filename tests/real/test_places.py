"""Repairs in place, split files and SARIF, with the real programs."""

import json
import shutil
import subprocess
import tarfile
import time

import jsonschema

import endmark
from endmark.locate.record_paths import record_path
from support.command import ENDMARK, assert_refused, run
from support.engines import CACHE, llama_cpp, llama_server
from support.headers import never_stops
from support.real_models import never_stopping_smol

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
