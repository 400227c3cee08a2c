"""What a chat template does with the requests of agents, and `--lenient`."""

import json
import random
from pathlib import Path

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

import endmark
from endmark.formats.template import shapes
from support.command import run
from support.headers import CONTENT, chatml, healthy_chat, read_values
from support.sources import generation
from support.templates import CALLS, DROPS_LATE_SYSTEM, MUST_ALTERNATE, REFUSES_LATE_SYSTEM, turns

KEY, IGNORES, REWRITES = "tokenizer.chat_template", "template-ignores-tools", "template-rewrites-history"
PYTHON = {"transformers", "llama-cpp-python"}
TOOLS = "{{ tools | tojson if tools else '' }}"
ANY_CALL = chatml()[chatml().index("{% for c") : chatml().index("{% endfor %}") + len("{% endfor %}")]
LOOP = (
    "{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}"
    "{% for part in m.content %}{{ part.text or '<picture>' }}{% endfor %}{% else %}{{ m.content or '' }}{% endif %}"
)
KNOWN_ROLES = "{% set messages = messages | selectattr('role', 'in', ['system', 'user', 'assistant', 'tool']) %}"


def template(content=CONTENT, calls=ANY_CALL, lead=""):
    return chatml(lead=lead + TOOLS, body=content + calls)


def folder_with(bench, text):
    return bench.source(healthy_chat(), eos_token="<|im_end|>", chat_template=text, files=generation(261))


def rules(report, engine=None):
    return {finding.rule for finding in report.findings if engine in (None, *finding.engines)}


def render(text, messages):
    def refuse(message):
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    return environment.from_string(text).render(messages=messages, raise_exception=refuse)


def abridged(text, *roles):
    prompt = render(text, [{"role": role, "content": str(number)} for number, role in enumerate(roles)])
    return prompt.replace("<|im_start|>", "").replace("<|im_end|>\n", ";").replace("\n\n", "+").replace("\n", " ")


def lenient(bench, text):
    output = endmark.fix(bench.file(healthy_chat(template=text)), lenient=True, output=bench.folder / "o", force=True)
    return read_values(output.output)[KEY][1]


def call(arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("text", "shape", "rule", "engines"),
    [
        (template(lead=KNOWN_ROLES), shapes.DEVELOPER, "drops", {*PYTHON, "mlx-lm", "sglang"}),
        (
            template(lead=KNOWN_ROLES + "{# 'developer' #}"),
            shapes.DEVELOPER,
            "drops",
            {*PYTHON, "mlx-lm", "sglang", "vllm"},
        ),
        (template("{{ m.content or '' }}"), shapes.USER_PARTS, "drops", PYTHON),
        (template("{{ '' + (m.content or '') }}"), shapes.USER_PARTS, "refuses", PYTHON),
        (template("{{ m.content or '' }}{# image #}"), shapes.USER_PARTS, "drops", {*PYTHON, "sglang"}),
        (template(LOOP), shapes.TOOL_PARTS, "drops", {*PYTHON, "llama.cpp"}),
        (template(LOOP), shapes.SYSTEM_PARTS, "drops", {*PYTHON, "llama.cpp", "vllm", "sglang"}),
        (template(CONTENT + "{{ m.content if m.content is none else '' }}"), shapes.NULL_CONTENT, "drops", PYTHON),
        (template(CONTENT + "{{ '' if 'x' in m.content }}"), shapes.NULL_CONTENT, "refuses", PYTHON),
        (template(calls=CALLS), shapes.STRING_ARGUMENTS, "drops", PYTHON),
        (template(calls=CALLS.replace("| tojson", "| items | list")), shapes.STRING_ARGUMENTS, "refuses", PYTHON),
        (
            template(calls=CALLS.replace("| tojson", "+ ''")),
            shapes.OBJECT_ARGUMENTS,
            "refuses",
            {*PYTHON, "vllm", "mlx-lm", "sglang"},
        ),
    ],
)
def test_a_lost_shape_names_only_the_engines_that_pass_it_on(bench, text, shape, rule, engines):
    folder = folder_with(bench, text)
    found = [each for each in endmark.check(folder).findings if shape in each.evidence]
    assert {(each.rule, each.severity) for each in found} == {(f"template-{rule}", "note")}
    assert {engine for each in found for engine in each.engines} == engines
    assert endmark.fix(folder).edits == ()
    assert endmark.fix(folder, lenient=True, in_place=True).after.findings == ()
    assert (endmark.check(folder).findings, endmark.fix(folder, lenient=True).edits) == ((), ())


class TestLenient:
    @pytest.mark.parametrize(
        ("template", "rule"),
        [
            (REFUSES_LATE_SYSTEM, "template-refuses"),
            (DROPS_LATE_SYSTEM, "template-drops"),
            (MUST_ALTERNATE, "template-refuses"),
        ],
    )
    def test_only_when_asked(self, bench, template, rule):
        model, source = healthy_chat(template=template), folder_with(bench, template)
        assert (rules(endmark.check(bench.file(model)), "llama.cpp"), bench.repair(model)) == ({rule, IGNORES}, {})
        output = endmark.fix(bench.file(model), lenient=True, output=bench.folder / "out.gguf").output
        assert read_values(output)[KEY][1].endswith(template)
        assert (rules(endmark.check(output, source=source)), endmark.fix(output, lenient=True).edits) == ({IGNORES}, ())

    def test_a_template_that_needs_none(self, bench):
        assert endmark.fix(bench.file(healthy_chat()), lenient=True).edits == ()

    @pytest.mark.parametrize(
        ("template", "roles", "expected"),
        [
            (REFUSES_LATE_SYSTEM, "user assistant system user", "user 0;assistant 1;user 2+3;"),
            (REFUSES_LATE_SYSTEM, "system system user system", "system 0+1;user 2+3;"),
            (REFUSES_LATE_SYSTEM, "user assistant tool system", "user 0+3;assistant 1;tool 2;"),
            (REFUSES_LATE_SYSTEM, "system user user", "system 0;user 1;user 2;"),
            (MUST_ALTERNATE, "user user user assistant system user", "user 0+1+2;assistant 3;system 4;user 5;"),
        ],
    )
    def test_what_it_renders(self, bench, template, roles, expected):
        output = endmark.fix(
            bench.file(healthy_chat(template=template)), lenient=True, output=bench.folder / "o"
        ).output
        assert abridged(read_values(output)[KEY][1], *roles.split()) == expected

    def test_it_is_applied_for_engines_that_were_not_chosen(self, bench):
        repair = endmark.fix(bench.file(healthy_chat(template=template(calls=CALLS))), lenient=True)
        assert ([each.fixable for each in repair.before.findings], repair.after.findings) == ([True], ())

    def test_only_lists_of_text_are_joined(self, bench):
        text, picture = template(LOOP), {"type": "image"}
        parts = [{"type": "text", "text": letter} for letter in "ab"]
        unchanged = [
            ("user", parts),
            ("user", [picture, *parts]),
            ("tool", [picture, *parts]),
            ("tool", [1]),
            ("tool", []),
        ]
        repaired = lenient(bench, text)
        for messages in ([{"role": role, "content": content}] for role, content in unchanged):
            assert render(repaired, messages) == render(text, messages)
        assert "tool\na\nb<" in render(repaired, [{"role": "tool", "content": parts}])

    def test_a_developer_becomes_the_user_where_there_is_no_system_role(self, bench):
        text = MUST_ALTERNATE + "{{ raise_exception('no') if messages[0].role != 'user' }}"
        assert abridged(lenient(bench, text), "developer", "user") == "user 0+1;"

    def test_arguments_are_read_as_json_loads_reads_them(self, bench):
        chance, repaired = random.Random(20), lenient(bench, template(calls=CALLS))

        def value(depth):
            text = "".join(
                chance.choices('ab"\\/u0{}[]:, \n\t\x00\x7f\u00e9\u4e2d\ufeff\U0001f9a9', k=chance.randrange(8))
            )
            simple = [text, chance.randrange(-99, 10**20), chance.uniform(-1, 1) * 10.0 ** chance.randrange(-30, 30)]
            if depth and chance.random() < 0.6:
                items = [value(depth - 1) for _ in range(chance.randrange(4))]
                return items if chance.random() < 0.5 else {f"{text}{n}": item for n, item in enumerate(items)}
            return chance.choice([*simple, text, True, False, None])

        objects = [{"a": value(3), "items": value(1)} for _ in range(200)]
        texts = [json.dumps(each, ensure_ascii=n % 2, indent=n % 3 or None) for n, each in enumerate(objects)]
        given = map(call, [*texts, '{"a":"\\/"}', ""])
        assert render(repaired, list(given)) == render(repaired, list(map(call, [*objects, {"a": "/"}, {}])))

    @pytest.mark.parametrize(
        "bad", ['{"a": "b', '{"a": "\\', "{a: b}", '{"a"}', "{1: 2}", '{"a": 1}}', "[1]", "]", "hi"]
    )
    def test_bad_json_stays_as_it_is(self, bench, bad):
        text = template(calls=CALLS)
        assert render(lenient(bench, text), [call(bad)]) == render(text, [call(bad)])

    @pytest.mark.parametrize(
        "text", [REFUSES_LATE_SYSTEM, chatml(lead=REFUSES_LATE_SYSTEM.split("<|im_start|>")[0] + "{% endfor %}")]
    )
    def test_an_earlier_releases_prelude_is_replaced(self, bench, text):
        earlier = (Path(__file__).parents[2] / "data" / "lenient-prelude-c537558.jinja").read_text()
        assert lenient(bench, earlier + text) == lenient(bench, text) != text
        pin = '{% set eos_token = "<|im_end|>" %}\n'
        assert lenient(bench, pin + earlier + text) == lenient(bench, pin + text)


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (chatml(body=CONTENT + ANY_CALL), "tools"),
        (template(calls=""), "tool calls"),
        (template(lead=KNOWN_ROLES.replace(", 'tool'", ", 'developer'")), "tool results"),
        (chatml(body=CONTENT), "tools and tool calls"),
    ],
)
def test_what_of_tools_never_reaches_the_model(bench, text, lost):
    (finding,) = endmark.check(bench.file(healthy_chat(template=text))).findings
    assert (finding.rule, finding.severity) == (IGNORES, "note")
    assert finding.summary.startswith(f"{lost} will never reach the model")


class TestHistory:
    def finding(self, bench, text):
        model = bench.file(healthy_chat(template=text))
        assert endmark.fix(model, lenient=True).edits == ()
        return next((each for each in endmark.check(model).findings if each.rule == REWRITES), None)

    @pytest.mark.parametrize(
        ("keeps", "switch"),
        [
            ("false", None),
            ("preserve_thinking", '{"preserve_thinking": true}'),
            ("forget is false", '{"forget": false}'),
        ],
    )
    def test_reasoning_that_goes_once_a_user_message_follows(self, bench, keeps, switch):
        is_recent = "not messages[loop.index:] | selectattr('role', 'eq', 'user') | list"
        shown = f"m.reasoning_content and enable_thinking is not false and ({keeps} or {is_recent})"
        found = self.finding(bench, template(f"{{{{ m.reasoning_content if {shown} }}}}{CONTENT}"))
        assert (found.severity, "prompt changes after the earlier user message" in found.evidence) == ("note", True)
        assert (switch or "has no switch") in found.cure

    def test_a_system_message_that_moves(self, bench):
        moved = "{{ messages[0].content if loop.last and loop.length > 1 and messages[0].content is string }}"
        assert "prompt changes after the system message" in self.finding(bench, template(moved + CONTENT)).evidence

    def test_a_generation_prompt_that_opens_the_reasoning_is_none(self, bench):
        assert self.finding(bench, turns("<|im_start|>" + CONTENT + "<|im_end|>", "<|im_start|><think>")) is None


def test_lm_studios_jinja_is_listed_as_not_checked(bench):
    model = bench.file(healthy_chat())
    for command in "check", "fix":
        assert "skipped[lmstudio] LM Studio renders" in run(command, model, "--engine", "lmstudio").stdout
    assert "lmstudio" not in run("check", model).stdout + run("check", model, "--engine", "jan").stdout


def test_no_launch_flag_takes_the_place_of_a_template_for_tools(bench, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(bench.folder / "cache"))
    named = [{"name": name, "template": template(lead=KNOWN_ROLES)} for name in ("default", "tool_use")]
    one, both = (
        endmark.fix(bench.source(healthy_chat(), chat_template=each, eos_token="<|im_end|>"), lenient=True)
        for each in (named[:1], named)
    )
    assert ("vllm" in one.launch_flags, bool(both.edits), both.launch_flags) == (True, True, {})
