"""Models in Ollama's store."""

import re
from pathlib import Path

import pytest

import endmark
from endmark.formats.template.render import render_go_probes
from support.bench import found, without_agent_notes
from support.command import assert_refused, run
from support.headers import CONTENT, Model, chatml, healthy_chat, never_stops
from support.ollama import GO_CHATML, GO_CONSTRUCTS, GO_CONTENTS, GO_QUOTED_BRACES, LATER, write_ollama_model


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def bare():
    return Model("<|endoftext|>", "<|im_start|>", "<|fertig|>", eos="<|endoftext|>", tensors=["a"])


@pytest.mark.parametrize(
    "template",
    [
        GO_CHATML,
        "{{ if .System }}{{ .System }}{{ end }}<|im_start|>{{ .Prompt }}<|im_start|>{{ .Response }}<|fertig|>",
        '{{ range .Messages }}{{/* "}}" */}}{{ with .Content }}<|im_start|>'
        '{{ . | printf "%s" }}{{ `<|fertig|>` }}{{ end }}{{ end }}',
    ],
)
def test_the_end_of_turn_token_is_found_in_the_go_template(store, template):
    write_ollama_model(store, "m", bare(), template=template)
    report = endmark.check("ollama:m")
    assert (found(report, "error"), report.findings[0].engines[0]) == ({"stop-missing": "error"}, "ollama")
    assert endmark.show("ollama:m").contract.stop == (259, 261)


@pytest.mark.parametrize("eos", ["<｜fertig｜>", "<e>"])
def test_a_template_with_braces_in_a_string(store, eos):
    model = Model("<e>", *dict.fromkeys(re.findall("<｜.+?｜>", GO_QUOTED_BRACES)), eos=eos)
    write_ollama_model(store, "m", model, template=GO_QUOTED_BRACES)
    report = endmark.check("ollama:m")
    assert "ollama-template" not in [skipped.check for skipped in report.skipped]
    assert found(report, "error") == ({"stop-missing": "error"} if eos == "<e>" else {})
    assert set(endmark.show("ollama:m").contract.stop) == {model[eos], model["<｜fertig｜>"]}


def test_go_is_rendered_as_go():
    rendered = render_go_probes(GO_CONTENTS + "|".join(GO_CONSTRUCTS)).outputs["answer"]
    assert rendered.split("|")[1:] == list(GO_CONSTRUCTS.values())


def test_a_template_that_stops_where_the_response_starts_has_no_end_of_turn_token(store):
    template = "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"
    for name, ending in ("a", ""), ("b", "{{ .Response }}"):
        write_ollama_model(store, name, healthy_chat(template=chatml(body=CONTENT)), template=template + ending)
        # Unlike the GGUF's template, it writes no end-of-turn token after earlier answers either.
        assert found(endmark.check(f"ollama:{name}"), "error", "warning") == {"template-differs": "warning"}


def test_a_stop_parameter_makes_up_for_a_missing_stop_token(store):
    write_ollama_model(store, "m", never_stops(), template=GO_CHATML, params={"stop": ["<|fertig|>", "User:"]})
    assert endmark.check("ollama:m").ok
    assert not endmark.check("ollama:m", engines=["llama.cpp"]).ok


def test_a_template_of_another_model(store):
    write_ollama_model(store, "m", healthy_chat(), template=GO_CHATML)
    assert found(endmark.check("ollama:m"), "error", "warning") == {"marker-absent": "error"}


@pytest.mark.parametrize(
    "template", ["{{ if }}", "{{ end }}{{ .Messages }}", "{{ mystery .Messages }}", "{{ " * 5000, "{{ (((( }}"]
)
def test_a_template_that_cannot_be_read_is_skipped(store, template):
    write_ollama_model(store, "m", healthy_chat(template=chatml(body=CONTENT)), template=template)
    report = endmark.check("ollama:m")
    assert (without_agent_notes(report), [skipped.check for skipped in report.skipped]) == (
        (),
        ["ollama-template", "source"],
    )


def test_names(store):
    write_ollama_model(store, "Repo", healthy_chat(), config=LATER, tree="manifests-v2/hf.co/org")
    write_ollama_model(store, "m", healthy_chat(), config=LATER, tree="manifests-v2/ollama.com/library")
    for name in "hf.co/org/repo", "m:latest", "library/m":
        assert endmark.check(f"ollama:{name}").ok
    assert_refused(run("check", "ollama:../m"), "no such model")


def test_the_modelfile_keeps_everything(store, tmp_path):
    layers = {"system": "Be brief.", "params": {"stop": ["a b", "c"], "temperature": 0.5}, "projector": b"x"}
    write_ollama_model(store, "m", bare(), config={"parser": "p"}, template=GO_CHATML + '"""\nFROM x', **layers)
    assert_refused(run("fix", "ollama:m", "--in-place"), "-o fixed.gguf")
    assert run("fix", "ollama:m", "-o", tmp_path / "out.gguf").returncode == 0
    assert endmark.show(tmp_path / "out.gguf").contract.stop == (259, 261)
    first, projector, rest = (tmp_path / "out.Modelfile").read_text().split("\n", 2)
    assert (first, "sha256-" in projector) == ("FROM ./out.gguf", True)
    assert rest == (
        f'TEMPLATE """{GO_CHATML}""{{{{/* */}}}}"\nFROM x"""\nPARSER p\nSYSTEM """Be brief."""\n'
        'PARAMETER stop """a b"""\nPARAMETER stop c\nPARAMETER temperature 0.5\n'
    )


def test_odd_layers_are_read_and_kept(store, tmp_path):
    messages = [{"role": "assistant", "tool_calls": [{}]}, {"role": "tool", "content": "It is 4."}]
    layers = {"license": b"\xa9 M\xfcller\r\nFree.", "messages": messages, "draft": b"GGUF", "novelty": b"x"}
    write_ollama_model(store, "m", never_stops(), config=LATER, **layers)
    assert found(endmark.check("ollama:m"), "error") == {"stop-missing": "error"}
    endmark.fix("ollama:m", output=tmp_path / "out.gguf")
    _, draft, rest = (tmp_path / "out.Modelfile").read_bytes().decode().split("\n", 2)
    assert Path(draft.removeprefix("DRAFT ").strip('"')).read_bytes() == b"GGUF"
    assert rest == (
        'REQUIRES 0.30.0\nLICENSE """\ufffd M\ufffdller\r\nFree."""\n'
        'MESSAGE assistant """"""\nPARAMETER message """tool: It is 4."""\n'
        "# A Modelfile cannot hold its novelty layer.\n# A Modelfile cannot hold the tool_calls of its messages.\n"
    )


@pytest.mark.parametrize(
    "layers",
    [{"system": 'x"""\nADAPTER y'}, {"system": 'x"\0""\nADAPTER y'}, {"params": {"adapter": "y"}}],
    ids=["quotes", "quotes around what the parser drops", "a parameter"],
)
def test_text_cannot_add_commands_to_the_modelfile(store, tmp_path, layers):
    write_ollama_model(store, "m", never_stops(), **layers)
    assert_refused(run("fix", "ollama:m", "-o", tmp_path / "out.gguf"), "cannot hold")
    assert list(tmp_path.iterdir()) == [store]
