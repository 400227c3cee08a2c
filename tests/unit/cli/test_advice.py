"""The README's table of symptoms, and the commands that endmark prints."""

import json
import re
import shlex
from pathlib import Path

import pytest

import endmark
from endmark.cli.app import whole_parser
from support.command import run, run_json
from support.folders import CONFIG, never_stopping_folder
from support.headers import Model, chatml, healthy_chat, never_stops
from support.hub import Hub
from support.ollama import write_ollama_model
from support.retrievers import bert, qwen3_embedding
from support.sources import write_source
from support.templates import HARMONY, REFUSES_LATE_SYSTEM

README = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| (.+?) \| (`endmark .+) \|$", README, re.MULTILINE))
WITH_TOOLS = chatml(lead="{% if tools %}{{ tools | tojson }}{% endif %}")
CHAT = {"eos_token": "<|im_end|>", "chat_template": chatml()}


def harmony(**keys):
    return Model("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", template=HARMONY, **keys)


def stops_on_a_comma():
    return healthy_chat(eot=11)


def with_broken_markers():
    model = healthy_chat()
    model.types[model["<|im_start|>"]] = 1
    return model


# Each symptom's model, its source's settings, and the rule that finds it.
FAULTS = {
    "It never stops": (never_stops(), None, "stop-missing"),
    "It stops early": (stops_on_a_comma(), None, "stop-on-text"),
    "It writes gibberish": (healthy_chat(template=chatml("<|eot_id|>", "<|x|>")), CHAT, "marker-absent"),
    "Tool calls fail": (healthy_chat(), CHAT | {"chat_template": WITH_TOOLS}, "template-differs"),
    "An agent gets template errors": (healthy_chat(template=REFUSES_LATE_SYSTEM), None, "template-refuses"),
    "Search results are poor": (
        qwen3_embedding(name=None),
        {"single": "$A <|endoftext|>", "pooling": "lasttoken"},
        "suffix-missing",
    ),
}


def statuses(symptom, folder, **options):
    commands = re.findall("`endmark ([^`]+)`", ROWS[symptom])
    return [run(*shlex.split(command), cwd=folder, **options).returncode for command in commands]


def rules(model, **options):
    return {finding.rule for finding in endmark.check(model, **options).findings if "llama.cpp" in finding.engines}


class TestSymptoms:
    def test_each_row_has_a_test(self):
        """`tests/real/test_probe.py` has the one for "It is worse on this server"."""
        assert len(ROWS.keys() - FAULTS.keys()) == 8

    @pytest.mark.parametrize("symptom", FAULTS)
    def test_a_repair(self, tmp_path, symptom):
        model, settings, rule = FAULTS[symptom]
        source = settings and write_source(tmp_path / "org" / "model", model, **settings)
        assert rule in rules(model.write(tmp_path / "model.gguf"), source=source)
        assert statuses(symptom, tmp_path) == [0]
        assert rule not in rules(tmp_path / "fixed.gguf", source=source)

    def test_a_folder(self, tmp_path):
        assert not endmark.check(folder := never_stopping_folder(tmp_path / "model-folder")).ok
        assert statuses("It never stops in vLLM, SGLang, MLX or transformers", tmp_path) == [0]
        assert endmark.check(folder).ok

    def test_a_fine_tune(self, tmp_path):
        """`tests/real/test_fine_tunes.py` runs `verify`, the row's second command."""
        never_stopping_folder(tmp_path / "my-fine-tune")
        command = ROWS["My fine-tune never stops, or ends in junk"].split("`")[1]
        assert run(*shlex.split(command)[1:], cwd=tmp_path).returncode == 1

    def test_before_a_fine_tune(self, tmp_path):
        write_source(tmp_path / "org" / "model", healthy_chat(), **CHAT)
        for text, status in ("### Response:\nHi", 1), ("<|im_end|>\n<|im_start|>assistant\nHi<|im_end|>", 0):
            (tmp_path / "train.jsonl").write_text(json.dumps({"text": text}))
            assert statuses("I am about to fine-tune", tmp_path) == [status]

    def test_a_fine_tune_that_does_not_convert(self, tmp_path):
        write_source(tmp_path / "org" / "base", healthy_chat(), **CHAT)
        for name, status in ("MyOwnForCausalLM", 1), ("LlamaForCausalLM", 0):
            files = {"config.json": {"architectures": [name]}}
            write_source(tmp_path / "my-fine-tune", healthy_chat(), files=files, **CHAT)
            assert statuses("My fine-tune is worse than its base, or does not convert", tmp_path) == [status]

    def test_a_new_upload(self, tmp_path):
        never_stops().write(tmp_path / "model.gguf")
        (tmp_path / "new").mkdir()
        never_stops(eos="<|fertig|>").write(tmp_path / "new" / "model-Q4_K_M.gguf")
        with Hub(tmp_path / "home") as hub:
            hub.publish("org/model-GGUF", tmp_path / "new")
            assert statuses("The publisher uploaded it again", tmp_path, env=hub.env) == [1, 0]
            assert statuses("The publisher uploaded it again", tmp_path, env=hub.env) == [0, 0]

    def test_before_an_upload(self, tmp_path):
        write_source(tmp_path / "org" / "model", healthy_chat(), **CHAT)
        (tmp_path / "out").mkdir()
        healthy_chat().write(tmp_path / "out" / "a.gguf")
        assert statuses("I am about to publish", tmp_path) == [0]
        with_broken_markers().write(tmp_path / "out" / "b.gguf")
        assert statuses("I am about to publish", tmp_path) == [1]


def printed_commands(result):
    """Within a line a command stands in backticks."""
    found = re.findall(
        r"`endmark ([^`]+)`|(?<!`)\bendmark (?!beside)([a-z]+ .+)$", result.stdout + result.stderr, re.MULTILINE
    )
    return [shlex.split(inline or last) for inline, last in found]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *((model, settings) for model, settings, _ in FAULTS.values()),
        (never_stops(), {"eos_token": "<|endoftext|>", "files": {"config.json": CONFIG}}),
        (healthy_chat(add_eos=True), None),
        (harmony(eos="<|end|>"), None),
        (bert(), None),
        (bert(pooling=1), {"pooling": "max"}),
    ],
)
def test_every_printed_command_runs(tmp_path, model, settings):
    model.write(tmp_path / "my model.gguf")
    given = [
        "my model.gguf",
        *(["--source", write_source(tmp_path / "a source", model, **settings)] if settings else []),
    ]
    results = [run(name, *given, cwd=tmp_path) for name in ("check", "fix")]
    commands = {tuple(command) for result in results for command in printed_commands(result)}
    for command in commands:
        assert command[1] == "my model.gguf"
        whole_parser().parse_args(command)
        if command[0] != "serve" and (settings or command[0] != "export"):  # Those two need further libraries.
            result = run(*command[:-1], f"out-{hash(command)}" if "-o" in command else command[-1], cwd=tmp_path)
            assert result.returncode in (0, 1), result.stderr
    assert commands or "help: " in results[0].stdout


@pytest.mark.parametrize("form", ["text", "json", "sarif", "github"])
def test_a_command_is_whole_in_every_format(tmp_path, form):
    healthy_chat(template=REFUSES_LATE_SYSTEM).write(tmp_path / "m.gguf")
    printed = run("check", "m.gguf", "--format", form, cwd=tmp_path).stdout
    assert set(re.findall(r'endmark fix [^"\n]*', printed)) == {"endmark fix m.gguf --lenient -o fixed.gguf"}


def test_an_advised_output_does_not_exist_yet(tmp_path):
    never_stops().write(tmp_path / "fixed.gguf")
    assert run("check", "fixed.gguf", cwd=tmp_path).stdout.endswith("endmark fix fixed.gguf -o fixed-2.gguf\n")


def test_each_model_is_advised_an_output_of_its_own(tmp_path):
    healthy_chat().write(tmp_path / "a.gguf")
    never_stops().write(tmp_path / "b.gguf")
    healthy_chat(template=REFUSES_LATE_SYSTEM).write(tmp_path / "c.gguf")
    commands = printed_commands(run("check", "a.gguf", "b.gguf", "c.gguf", cwd=tmp_path))
    assert {(command[1], command[-1]) for command in commands} == {("b.gguf", "fixed.gguf"), ("c.gguf", "fixed-2.gguf")}


def test_a_name_with_a_leading_dash_is_not_printed_as_a_flag(tmp_path):
    original = never_stops().write(tmp_path / "-m.gguf").read_bytes()
    result = run("fix", "./-m.gguf", "--in-place", cwd=tmp_path)
    assert [run(*command, cwd=tmp_path).returncode for command in printed_commands(result)] == [0, 0]
    assert (tmp_path / "-m.gguf").read_bytes() == original


def test_check_shows_the_edit_that_fix_makes_for_a_named_slot(bench):
    file, options = bench.file(never_stops()), {"overrides": {"eot": "<|fertig|>"}}
    (edit,) = endmark.fix(file, **options).edits
    assert [finding.cure for finding in endmark.check(file, **options).findings if finding.fixable] == [edit]


def test_a_dry_run_points_to_no_file_that_lacks_its_edits(bench):
    assert "which you did not choose: stop-missing.\n" in run("fix", bench.file(never_stops())).stdout


def test_fix_says_what_it_did_not_compare(bench):
    assert "\nskipped[source] " in run("fix", bench.file(never_stops()), "--in-place").stdout


def test_an_unknown_engine_lists_the_apps_too(bench):
    assert "lmstudio, jan, koboldcpp" in run("check", bench.file(never_stops()), "--engine", "lm-studio").stderr


def test_what_remains_for_other_engines_takes_one_line(tmp_path):
    never_stops().write(tmp_path / "m.gguf")
    lines = run("fix", "m.gguf", "-o", "f.gguf", cwd=tmp_path).stdout.splitlines()
    assert [line for line in lines if "transformers" in line] == [
        "Left for transformers, which you did not choose: stop-missing. To see it: endmark check f.gguf"
    ]
    assert lines[-1] == "Wrote f.gguf: ok"


@pytest.mark.parametrize("app", ["lmstudio", "Jan", "koboldcpp"])
def test_an_app_stands_for_its_engine(bench, app):
    result = run("check", bench.file(never_stops()), "--engine", app)
    assert (result.returncode, "llama.cpp" in result.stderr) == (1, True)


def test_lm_studio_runs_a_folder_in_mlx(tmp_path):
    (report,) = run_json("check", never_stopping_folder(tmp_path), "--engine", "lmstudio")["models"]
    assert [each["engines"][0] for each in report["findings"] if each["severity"] == "error"] == ["mlx-lm"]


def test_it_answers_nonsense_in_ollama(tmp_path):
    write_ollama_model(tmp_path / "store", "my-model", healthy_chat())
    assert statuses("It answers nonsense in Ollama", tmp_path, env={"OLLAMA_MODELS": str(tmp_path / "store")}) == [0]
    assert "<|im_start|>user" in (tmp_path / "fixed.Modelfile").read_text()
