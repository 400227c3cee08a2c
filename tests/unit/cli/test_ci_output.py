"""What publishers use in continuous integration."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from endmark.checks.catalogue import RULES
from endmark.cli import rules
from endmark.text import command_line, harmless
from support.command import ENDMARK, assert_refused, run
from support.headers import Model, chatml, healthy_chat, never_stops


def test_fail_on_and_ignore(bench):
    broken, doubtful = bench.file(never_stops()), bench.file(healthy_chat(eos="<|endoftext|>"))
    assert [run("check", doubtful, "--fail-on", level).returncode for level in ("error", "warning")] == [0, 1]
    assert run("check", broken, "--fail-on", "never").returncode == 0
    ignored = run("check", broken, "--ignore", "stop-missing")
    assert (ignored.returncode, "stop-missing" in ignored.stdout) == (0, False)
    assert_refused(run("check", broken, "--ignore", "stop-mising"), "no rule")


def test_a_models_text_stays_inside_its_annotation(tmp_path):
    closer = "<x%0A##[error]\n::error::y>"
    model = Model("<e>", "<a>", closer, eos="<e>", template=chatml(closer, "<a>"))
    model.write(tmp_path / "a,b.gguf")
    lines = run("check", "a,b.gguf", "--format", "github", cwd=tmp_path).stdout.splitlines()
    assert [line.split("::")[1] for line in lines] == [
        f"{level} file=a%2Cb.gguf,title=stop-missing" for level in ("error", "warning")
    ]
    assert "<x%250A## [error]\\n::error::y>" in lines[0]


@pytest.mark.parametrize("command", ["show", "fix", "check", "check json", "show json", "check sarif", "check github"])
def test_no_text_becomes_a_command_to_the_runner(tmp_path, command):
    closer, name = "<##[error]x##vso[task.complete]>", " ::error::##[error].gguf"
    Model("<e>", "<a>", closer, eos="<e>", template=chatml(closer, "<a>")).write(tmp_path / name)
    command, _, form = command.partition(" ")
    options = ["--format", form] if form else []
    results = [run(command, model, *options, cwd=tmp_path) for model in (name, "absent##[error].gguf")]
    for line in "".join(result.stdout + result.stderr for result in results).splitlines():
        assert "##[" not in line and "##vso[" not in line
        assert not line.lstrip().startswith("::") or (form == "github" and " file=" in line[:20])
    assert "task.complete" in results[0].stdout
    if form == "json":
        assert closer in json.dumps(json.loads(results[0].stdout))


def test_a_log_line_is_no_command_either(monkeypatch):
    monkeypatch.setattr(rules, "run", lambda _: print("a ##[error]\n\t::error::b\r::error::", file=sys.stderr) or 0)
    assert run("rules").stderr.splitlines() == ["a ## [error]", "\t\\x3a:error::b", "\\x3a:error::"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_a_suggested_command_still_names_the_file():
    assert shlex.split(harmless(command_line(["endmark", "a##[b].gguf"]))) == ["endmark", "a##[b].gguf"]


def test_sarif(tmp_path):
    never_stops().write(tmp_path / "a b.gguf")
    run_entry = json.loads(run("check", "a b.gguf", "--format", "sarif", cwd=tmp_path).stdout)["runs"][0]
    result = run_entry["results"][0]
    assert (result["level"], run_entry["tool"]["driver"]["rules"][result["ruleIndex"]]["id"]) == (
        "error",
        "stop-missing",
    )
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b.gguf"


def test_rules():
    assert [line.split()[0] for line in run("rules").stdout.splitlines()[1:]] == list(RULES)
    assert "EOT or EOM" in run("rules", "stop-missing").stdout.replace("\n", " ")
    assert_refused(run("rules", "nope"), "no rule")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a current bash")
def test_completion():
    ask = 'COMP_WORDS=(endmark check --fa); COMP_CWORD=2; _shtab_endmark; echo "${COMPREPLY[@]}"'
    script = run("completion", "bash").stdout + "\n" + ask
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.strip() == "--fail-on"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_on_a_terminal(bench, tmp_path, no_color, coloured):
    ours, theirs = os.openpty()
    command = [*ENDMARK, "fix", bench.file(never_stops()), "-o", tmp_path / "out.gguf"]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode()
    assert ("Writing" in shown, "\x1b[32m" in shown) == (True, coloured)
