"""The names and signatures that programs may count on. Entries are only ever added."""

import dataclasses
import inspect
import re

import pytest

import endmark
from support.command import run
from support.headers import never_stops

EVIDENCE = "source=None overrides=None revision=None"
# What may be given by position, and then by keyword.
FUNCTIONS = {
    "show": ("model", EVIDENCE),
    "check": ("model", f"engines=() {EVIDENCE} data=None max_length=None"),
    "check_training": ("trainer", "engines=()"),
    "check_all": ("models=()", f"installed=False engines=() progress=None {EVIDENCE}"),
    "diff": ("a b", f"engine=None {EVIDENCE}"),
    "fix": (
        "model",
        f"output=None in_place=False engines=() force=False progress=None {EVIDENCE} "
        "template=None lenient=False from_model=None",
    ),
    "undo": ("model", "progress=None"),
    "export": ("model output", f"force=False {EVIDENCE}"),
    "for_transformers": ("model", EVIDENCE),
}
CLASSES = {
    "Change": "field a b message",
    "Contract": "prefix suffix pair stop eos pooling prompt answers template tokenizer",
    "Description": "model kind contract evidence engines unknown_engines tokens source_hint",
    "Evidence": "file key said",
    "Finding": "rule severity engines summary evidence cure fixable",
    "Repair": "edits before after output notes diff launch_flags engines",
    "Report": "model findings skipped",
    "Skipped": "check reason",
}


def test_the_public_names():
    assert sorted(endmark.__all__) == sorted([*FUNCTIONS, *CLASSES, "EndmarkError"])
    assert all(getattr(endmark, name).__doc__ for name in endmark.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_functions_signature(name):
    parameters = inspect.signature(getattr(endmark, name)).parameters.values()
    spelled = {p: re.sub(" ", "", str(p.replace(annotation=p.empty))) for p in parameters}
    positional, keywords = FUNCTIONS[name]
    assert [text for p, text in spelled.items() if p.kind is p.POSITIONAL_OR_KEYWORD] == positional.split()
    assert {text for p, text in spelled.items() if p.kind is p.KEYWORD_ONLY} == set(keywords.split())


@pytest.mark.parametrize("name", CLASSES)
def test_a_classs_fields(name):
    names = (field.name for field in dataclasses.fields(getattr(endmark, name)))
    assert [each for each in names if not each.startswith("_")] == CLASSES[name].split()


def test_what_is_derived_from_the_fields():
    finding = endmark.Finding(rule="r", severity="error", engines=(), summary="a", evidence="b", cure="", fixable=False)
    assert (finding.message, finding.rank, endmark.Report(model="m", findings=(finding,)).ok) == ("a: b", 0, False)


def test_a_report_prints_as_the_command_line_does(tmp_path):
    path = never_stops().write(tmp_path / "m.gguf")
    printed = run("check", path, "--engine", "ollama").stdout
    assert "To repair: endmark fix" in printed
    assert f"{endmark.check(path, engines=['ollama'])}\n" == printed
