"""The end of a turn, found by rendering."""

import re
import signal
import subprocess
import sys
from functools import partial

import pytest

import endmark
from endmark.formats.hf import steps
from endmark.formats.template import process, render
from support.command import run_json
from support.headers import USER_DEFINED, Model, chatml, never_stops
from support.templates import CALLS, HARMONY, INSTRUCT, OPENERS, turns

LAST_OPEN = "{% if not loop.last %}<z>{% endif %}"
CASES = {
    "closer": (chatml("<z>", "<a>"), ["<z>"]),
    "eos variable": (INSTRUCT, []),
    "next opener": (OPENERS, ["<|user|>", "<|observation|>"]),
    "harmony": (HARMONY, ["<|return|>", "<|call|>"]),
    "closer after white space and text": (
        turns("<a>{{ m.content }}\n[done]\n<z>\n".replace("[done]", "done")),
        ["<z>"],
    ),
    "content closer inside turn closer": (turns("<a><t>{{ m.content }}<u><z>"), ["<z>"]),
    "last turn left open": (turns("<a>{{ m.role }}<b>{{ m.content }}" + LAST_OPEN), ["<z>"]),
    "prompt always added": (turns("<a>{{ m.role }}<b>{{ m.content }}<z>", tail="<a>assistant<b>"), ["<z>"]),
    "eos only after the conversation": (turns("<a>{{ m.content }}<z>", tail="{{ eos_token }}"), ["<z>"]),
    "closer then eos": (
        turns("<a>{{ m.content }}<z>{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"),
        ["<z>"],
    ),
    "plain text": (turns("{{ m.role }}: {{ m.content }}\n\n", "assistant:"), []),
    "plain text and a thinking prompt": (turns("{{ m.role }}: {{ m.content }}\n\n", tail="assistant: <think>"), []),
    "tool call closer": (
        turns("<a>{{ m.content }}" + CALLS + "{{ '<m>' if m.tool_calls else '<z>' }}"),
        ["<z>", "<m>"],
    ),
    "tool call without closer": (turns("<a>{{ m.content }}" + CALLS + "{{ '' if m.tool_calls else '<z>' }}"), ["<z>"]),
    "parts of a turn end alike": (
        turns("{% if m.reasoning %}<a>{{ m.reasoning }}<p>{% endif %}<a>{{ m.content }}<p><z>"),
        ["<z>"],
    ),
    "only closer also ends reasoning": (
        turns("{% if m.reasoning %}<a>{{ m.reasoning }}<p>{% endif %}<a>{{ m.content }}<p>"),
        [],
    ),
    "empty system turn first": (
        turns("<a>{{ m.content }}<u><z>", lead="<b><z>").replace("<u>", "{{ '<u>' if m.role == 'assistant' }}"),
        ["<z>"],
    ),
    "text first and prompt always added": (
        turns("<a>{{ m.role }}\n{{ m.content }}<z>", lead="Hi. ", tail="<a>assistant"),
        ["<z>"],
    ),
    "only the next BOS": (turns("{{ bos_token + '[INST]' if m.role == 'user' }}{{ m.content }}"), []),
    "needs a variable": ("{{ 'Tools: ' + functions }}" + chatml("<z>", "<a>"), ["<z>"]),
    "needs a system message": (
        "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}" + chatml("<z>", "<a>"),
        ["<z>"],
    ),
    "needs content parts": (turns("<a>{% for p in m.content %}{{ p.text }}{% endfor %}<z>"), ["<z>"]),
    "generation tag": (turns("<a>{% generation %}{{ m.content }}<z>{% endgeneration %}"), ["<z>"]),
    "closer built from pieces": (turns("<a>{{ m.content }}{{ '<' ~ 'z' ~ '>' }}"), ["<z>"]),
    "names in a comment or dead branch": ("{# <y> #}{% if false %}<x>{% endif %}" + chatml("<z>", "<a>"), ["<z>"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_stop_set(bench, name):
    template, expected = CASES[name]
    markers = dict.fromkeys(["<E>", "<B>", "<z>", *re.findall(r"<[|/]?\w+\|?>|\[/?[gI]\w+\]", template)])
    model = Model(*markers, eos="<E>", bos="<B>", template=template)
    assert set(bench.contract(model).stop) == {model["<E>"], *model.ids(*expected)}


def test_stopping_on_one_token_that_always_comes_is_enough(bench):
    model = Model("<a>", "<z>", "<E>", eos="<E>", template=CASES["closer then eos"][0])
    assert bench.findings(model) == {}


def test_a_closing_tag_inside_the_closer_is_left_alone(bench):
    template = turns("<a>{{ m.content }}{% if m.role == 'assistant' %}</answer>{{ eos_token }}{% endif %}")
    model = Model("<a>", ("</answer>", USER_DEFINED), "<E>", eos="<E>", template=template)
    assert bench.contract(model).stop == model.ids("<E>")


def test_a_judge_quotes_the_conversation_within_one_turn(bench):
    template = turns("<b>{{ m.content }}</b>", lead="<a>Judge this: ", tail="<z><a>")
    model = Model("<a>", "<z>", ("<b>", USER_DEFINED), ("</b>", USER_DEFINED), eos="<z>", template=template)
    assert bench.findings(model) == {}


def test_an_ordinary_opener_is_no_reason_to_stop(bench):
    template = turns("{{ '<r_1>' if m.role == 'user' else '<r_2>' }}{{ m.content }}", "<r_2>")
    model = Model(("<r_1>", USER_DEFINED), ("<r_2>", USER_DEFINED), tokenizer="llama", eos=2, template=template)
    assert bench.findings(model) == {}


def test_the_tool_template_decides_the_tool_call(bench):
    raw = {"tokenizer.chat_template.tool_use": (CASES["tool call closer"][0], 8)}
    model = Model("<a>", "<z>", "<m>", eos="<z>", template=chatml("<z>", "<a>"), raw=raw)
    assert bench.contract(model).stop == model.ids("<z>", "<m>")


def test_a_closer_that_is_no_token(bench):
    assert bench.findings(Model("<E>", eos="<E>", template=chatml())) == {"marker-absent": "error"}
    assert bench.findings(Model("<E>", eos="<E>", template=CASES["plain text"][0])) == {}


HOSTILE = {
    "does not parse": "{% for %}",
    "does not finish": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "runs out of memory": "{% set n = namespace(s='x') %}{% for a in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "recurses": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "writes more than": "{% for a in range(99999) %}{{ messages }}{% endfor %}",
}


@pytest.fixture(params=HOSTILE)
def cause(request, monkeypatch):
    """Each hostile template, with a lower limit of the kind that it runs into, to be there sooner."""
    if request.param == "does not finish":
        monkeypatch.setattr(process, "MAX_SECONDS", 1)
    if request.param == "runs out of memory":
        monkeypatch.setattr(process, "MAX_MEMORY_BYTES", 100 << 20)
    return request.param


def test_a_hostile_template_costs_only_its_own_check(bench, cause):
    report = run_json("check", bench.file(never_stops(template=HOSTILE[cause], eot=9999)))["models"][0]
    assert [finding["rule"] for finding in report["findings"]] == ["id-out-of-range", "template-broken"]
    assert [skipped["check"] for skipped in report["skipped"] if cause in skipped["reason"]] == ["chat-template"]


def test_the_limits_hold_where_a_process_cannot_fork(monkeypatch, cause):
    monkeypatch.setattr(process, "_can_fork", lambda: False)
    assert cause in render.render_probes({"default": HOSTILE[cause]}).failure


def test_the_parent_watches_memory_where_the_kernel_does_not(monkeypatch):
    monkeypatch.setattr(process, "_can_fork", lambda: False)
    monkeypatch.setattr(process, "MAX_MEMORY_BYTES", 100 << 20)
    monkeypatch.setattr(subprocess.Popen, "__init__", without_kernel_limit(subprocess.Popen.__init__))
    hoard = "{% set s = 'x' * 200000000 %}" + HOSTILE["does not finish"]
    assert render.render_probes({"default": hoard}).failure == "it runs out of memory"


def without_kernel_limit(start):
    def patched(self, command, **options):
        script = f"import runpy, sys; sys.platform = 'other'; runpy.run_path({command[-1]!r}, run_name='__main__')"
        start(self, [*command[:-1], "-c", script], **options)

    return patched


@pytest.mark.parametrize(
    "template",
    ["chatml", "{{ messages[0].content | lstrip }}", "{{ 1 / 0 }}", "{{ 'x' }}", "{" * 2**21],
    ids=range(5),
)
def test_a_template_that_shows_nothing_is_skipped_without_blame(bench, template):
    report = endmark.check(bench.file(never_stops(template=template)))
    assert (report.findings, [skipped.check for skipped in report.skipped]) == ((), ["chat-template", "source"])


def test_a_template_cannot_reach_the_machine(bench, tmp_path):
    proof = tmp_path / "escaped"
    template = "{{ cycler.__init__.__globals__.os.mkdir(PATH) }}".replace("PATH", repr(str(proof)))
    assert endmark.check(bench.file(never_stops(template=template))).skipped
    assert not proof.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGCHLD")
@pytest.mark.parametrize("forks", [True, False])
def test_a_host_program_that_ignores_sigchld(bench, monkeypatch, request, forks):
    monkeypatch.setattr(process, "_can_fork", lambda: forks)
    monkeypatch.setattr(process, "MAX_SECONDS", 1)
    request.addfinalizer(partial(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_IGN)))
    unseen = f"{{# {forks} #}}"  # Renderings are cached.
    assert bench.errors(never_stops(template=unseen + chatml("<|fertig|>"))) == {"stop-missing"}
    assert "does not finish" in render.render_probes({"default": unseen + HOSTILE["does not finish"]}).failure
    with pytest.raises(steps.StepsCannotRun):
        steps.run([{"type": "Invented"}], [], ("a",))
