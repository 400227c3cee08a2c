"""Output, exit codes and failures of the command line."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from endmark.checks.catalogue import ABOUT_IDS, ABOUT_SCORES, ABOUT_TEMPLATES, RULES
from endmark.text import command_line
from support.command import ENDMARK, assert_refused, run, run_json
from support.headers import Model, chatml, healthy_chat, never_stops
from support.hub import LoopbackServer
from support.retrievers import bert

RELEASED_RULES = """
stop-missing stop-on-text stop-mid-turn eos-mismatch eos-suspect id-absent id-out-of-range key-type flag-aborts
vocabulary-unloadable marker-type marker-absent template-broken prefix-missing prefix-unwanted prefix-wrong
prefix-doubled suffix-missing suffix-wrong suffix-unwanted pair-layout pooling-missing pooling-wrong pooling-unwanted
pooling-unsupported rerank-prompt-missing rerank-head-missing rerank-head-differs pooler-dropped segments-needed
dense-dropped tokenizer-differs truncation-differs prompts-dropped source-disagrees conversion-loses
quantizations-disagree repair-interrupted unreadable source-ignored
"""


def test_check_fix_check(bench, tmp_path):
    broken, fixed = bench.file(never_stops()), tmp_path / "fixed.gguf"
    result = run("check", broken)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.startswith("error[stop-missing] answers will not stop in llama.cpp")
    assert "the chat template ends each answer with <|fertig|> (261), but llama.cpp stops only on" in result.stdout
    assert run("fix", broken, "-o", fixed).returncode == 0
    assert run("check", fixed).returncode == 0


def test_the_json_of_check(bench):
    models = bench.file(never_stops()), bench.file(healthy_chat())
    document = run_json("check", *models, "--engine", "llama.cpp", "--engine", "vllm")
    assert (document["schema"], [entry["model"] for entry in document["models"]]) == (1, list(map(str, models)))
    finding = document["models"][0]["findings"][0]
    assert {key: finding[key] for key in ("rule", "severity", "fixable")} == {
        "rule": "stop-missing",
        "severity": "error",
        "fixable": True,
    }
    assert (finding["engines"][0], "<|fertig|>" in finding["message"]) == ("llama.cpp", True)
    assert (document["models"][1]["findings"], document["models"][1]["skipped"][0]["check"]) == ([], "vllm")


def test_the_json_of_show(bench):
    document = run_json("show", bench.file(bert(pooling=1)))
    assert (document["schema"], document["kind"]) == (1, "embedding")
    assert document["contract"] == {
        "prefix": [101],
        "suffix": [102],
        "pair": [101, "A", 102, "B", 102],
        "stop": [],
        "eos": None,
        "pooling": "mean",
    }
    assert document["evidence"]["pooling"] == [{"file": "GGUF", "key": "bert.pooling_type", "said": "is mean"}]
    assert document["engines"]["llama.cpp@b9222"].keys() == document["contract"].keys()


@pytest.mark.parametrize("command", ["show", "check", "fix"])
def test_a_files_text_cannot_drive_the_terminal(tmp_path, command):
    closer = "<\x1b]0;owned\x07\x9b2J\u202e\r>"
    model = Model("<e>", "<a>", closer, eos="<e>", template=chatml(closer.replace("\r", "{{ '\\r' }}"), "<a>"))
    output = run(command, model.write(tmp_path / "model.gguf")).stdout
    assert "<\\x1b]0;owned\\x07\\x9b2J\\u202e\\r>" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_a_console_without_unicode(bench):
    model = Model("<｜end▁of▁sentence｜>", eos=259)
    assert "\\uff5cend" in run("show", bench.file(model), env={"PYTHONIOENCODING": "cp1252"}).stdout


@pytest.mark.parametrize("command", ["show", "check", "fix"])
def test_unusable_models(bench, tmp_path, command):
    cut = bench.file(never_stops())
    cut.write_bytes(cut.read_bytes()[:-40])
    assert_refused(run(command, cut), "truncated in the tensor data")
    assert_refused(run(command, tmp_path / "absent.gguf"), "no such file")
    assert_refused(run(command, "models/absent.gguf"), "no such file")
    assert_refused(run(command, "a\nb"), "a\\nb: ")


def test_unusable_calls(bench, tmp_path):
    model = bench.file(healthy_chat())
    assert_refused(run("check", model, "--engine", "llama.cpp@b1"), "unknown engine")
    assert_refused(run("check", model, "--source", tmp_path), "not a source model")
    assert_refused(run("check", model, "--source", model), "not a file")
    assert_refused(run("export", bench.source(healthy_chat()), "-o", tmp_path / "out"), "convert it first")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk(bench):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [*ENDMARK, "check", bench.file(never_stops())], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, result.stderr) == (2, "endmark: cannot write the output: no space left on device\n")


def test_every_rule_is_documented():
    root = Path(__file__).parents[3]
    code = "".join(path.read_text(encoding="utf-8") for path in (root / "src/endmark").rglob("*.py"))
    assert set(re.findall(r'= Rule\("""([a-z-]+):', code)) == set(RULES) >= set(RELEASED_RULES.split())
    assert set(RULES) >= ABOUT_IDS | ABOUT_TEMPLATES | ABOUT_SCORES
    page = runpy.run_path(root / "docs/write_rules.py")["page"]()
    assert (root / "docs/rules.md").read_text(encoding="utf-8") == page


def test_probe_fails_a_server_that_is_down():
    with LoopbackServer() as server:
        listing = (200, {}, b'{"data": [{"id": "m"}]}')
        server.answer = lambda request: listing if request.command == "GET" else (502, {}, b"")
        assert run("probe", server.url).returncode == 1
        server.answer = lambda request: listing if request.command == "GET" else (400, {}, b"")
        assert_refused(run("probe", server.url), "nothing could be observed")


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\a-1.gguf", r"C:\models\a-1.gguf"),
        ("eot=<|im_end|>", '"eot=<|im_end|>"'),
        ("a&calc,(b);^.gguf", '"a&calc,(b);^.gguf"'),
        ('{"a": "|"}', '"{""a"": ""|""}"'),
        ("my models\\", '"my models\\\\"'),
        ("$(calc).gguf", '"`$(calc).gguf"'),
        ("", '""'),
    ],
)
def test_a_command_for_a_windows_shell(monkeypatch, word, quoted):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line(["endmark", word]) == f"endmark {quoted}"


def test_fix_is_not_advised_where_it_repairs_no_error(bench):
    model = bert(tensors=["cls.output.weight"], add_eos=True, add_sep=False)
    printed = run("check", bench.file(model)).stdout
    assert ("  fix: " in printed, printed.splitlines()[-1].startswith("No edit repairs pooler-dropped")) == (True, True)
