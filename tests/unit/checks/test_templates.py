"""The rules for the chat template, `--template`, `--lenient` and `--from`."""

import pytest
from gguf import GGUFValueType as T
from jinja2.sandbox import ImmutableSandboxedEnvironment

import endmark
from support.bench import found
from support.command import assert_refused, run
from support.headers import Model, chatml, healthy_chat, never_stops, read_tensors, read_values
from support.ollama import GO_CHATML, write_ollama_model
from support.sources import generation
from support.templates import (
    CALLS,
    DIALECT,
    DROPS_LATE_SYSTEM,
    HARMONY,
    INSTRUCT,
    MUST_ALTERNATE,
    REFUSES_LATE_SYSTEM,
    turns,
)

KEY = "tokenizer.chat_template"
LLAMA_3 = chatml("<|eot_id|>", "<|start_header_id|>")
BODY, PROMPT = "<|im_start|>{{ m.role }}\n{{ m.content }}X<|im_end|>\n", "<|im_start|>assistant\n"
WITH_TOOLS = turns(BODY.replace("X", CALLS), PROMPT)


def source_with(bench, template, model=None):
    return bench.source(model or healthy_chat(), eos_token="<|im_end|>", chat_template=template, files=generation(261))


class TestDiffers:
    @pytest.mark.parametrize(
        ("theirs", "ours", "chat"),
        [
            (WITH_TOOLS, chatml(), "tool call"),
            (chatml(), WITH_TOOLS, "tool call"),
            (chatml(), chatml("<|im_end|> "), "[user]"),
            (chatml(), chatml().replace("m.content", "m.content | trim"), "blanks"),
            (chatml(), turns(BODY.replace("X", "{{ '!' if m.role == 'tool' }}"), PROMPT), "result"),
            (chatml() + "{{ '<think></think>' if enable_thinking is false }}", chatml(), "reasoning off"),
            (WITH_TOOLS, WITH_TOOLS.replace("tojson", "tojson(ensure_ascii=true)"), "text and a tool call"),
        ],
    )
    def test_shows_the_chat(self, bench, theirs, ours, chat):
        model, source = healthy_chat(template=ours), source_with(bench, theirs)
        (finding,) = endmark.check(bench.file(model), source=source).findings
        assert (finding.rule, finding.severity, chat in finding.evidence) == ("template-differs", "warning", True)
        assert bench.repair(model, source=source) == {}
        assert (
            endmark.fix(bench.file(model), source=source, template="source", output=bench.folder / "out").after.findings
            == ()
        )
        assert read_values(bench.folder / "out")[KEY][1] == theirs
        assert [change.field for change in endmark.diff(bench.file(model), source)] == ["template"]

    @pytest.mark.parametrize(
        "ours",
        [
            "{# mended #}" + chatml(lead="DATE"),
            chatml(lead="DATE").replace("m.", "turn.").replace(" m ", " turn "),
            chatml(lead="DATE").replace("\n", "\r\n") + "\r\n",
            chatml("{{ eos_token }}", lead="DATE"),
        ],
    )
    def test_only_what_renders_counts(self, bench, ours):
        today = "{{ strftime_now('%Y %H:%M:%S') }}"
        source = source_with(bench, chatml(lead=today))
        assert bench.findings(healthy_chat(template=ours.replace("DATE", today)), source=source) == {}

    def test_a_bos_that_the_tokenizer_adds_anyway(self, bench):
        model = healthy_chat("<s>", bos="<s>", add_bos=True)
        parts = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": chatml(lead="{{ bos_token }}")}
        assert bench.findings(model, source=bench.source(model, single="<s> $A", **parts)) == {}

    def test_a_marker_under_another_name_has_the_same_id(self, bench):
        assert "template-differs" not in bench.findings(never_stops(), source=source_with(bench, chatml()))


class TestMissing:
    def test_with_a_source(self, bench):
        model = Model("<e>", "<a>", "<z>", eos="<e>")
        source = bench.source(model, eos_token="<e>", chat_template=chatml("<z>", "<a>"))
        assert bench.findings(model, source=source)["template-missing"] == "error"
        assert bench.repair(model, source=source) == {KEY: chatml("<z>", "<a>"), "eot_token_id": 261}

    def test_without_one_the_name_decides(self, bench):
        assert bench.findings(Model("<e>", eos="<e>", name="Mine 2B It")) == {"template-missing": "warning"}
        assert bench.findings(Model("<e>", eos="<e>", name="Mine 2B Italian")) == {}


class TestErrors:
    @pytest.mark.parametrize(
        ("template", "rule"),
        [
            ("{% for %}", "template-broken"),
            ("{{ raise_exception('no') }}" + chatml(), "template-broken"),
            (turns(BODY), "template-no-prompt"),
            (LLAMA_3, "marker-absent"),
            (INSTRUCT.replace("{{ bos_token }}", ""), "marker-absent"),
            (chatml(start="<|begin|>"), "marker-absent"),
        ],
    )
    def test_the_sources_template_takes_its_place(self, bench, template, rule):
        model = healthy_chat(template=template)
        assert (bench.errors(model), bench.repair(model)) == ({rule}, {})
        assert (bench.repair(model, source=source_with(bench, chatml())), bench.remaining) == ({KEY: chatml()}, set())

    def test_a_source_that_is_no_better(self, bench):
        assert bench.repair(healthy_chat(template=turns(BODY)), source=source_with(bench, LLAMA_3)) == {}

    @pytest.mark.parametrize("lead", DIALECT)
    def test_llama_servers_own_jinja(self, bench, lead):
        path = bench.file(healthy_chat(template=chatml(lead=lead)))
        assert (
            tuple(endmark.check(path, engines=[name]).ok for name in ("llama.cpp", "llama.cpp@b9222")) == DIALECT[lead]
        )
        assert endmark.check(path, engines=["transformers"]).ok

    @pytest.mark.parametrize(
        "template",
        [
            INSTRUCT,
            turns("<|{{ m.role }}|>\n{{ m.content + eos_token }}\n", "<|assistant|>\n"),
            turns("{{ '[INST] ' ~ m.content ~ ' [/INST]' if m.role == 'user' else m.content ~ '</s>' }}"),
        ],
    )
    def test_markers_in_plain_text_are_healthy(self, bench, template):
        assert bench.errors(Model("<|im_start|>", "<|im_end|>", tokenizer="llama", eos=2, template=template)) == set()

    def test_an_end_in_pieces_that_the_source_has_too_is_a_doubt(self, bench):
        model = Model("<e>", eos="<e>", template=chatml())
        source = bench.source(model, eos_token="<e>", chat_template=chatml())
        assert bench.findings(model, source=source) == {"marker-absent": "warning"}


def test_ok_says_what_was_not_compared(bench):
    path = bench.file(healthy_chat())
    assert (
        "could not verify the tokenizer, the chat template and whether BOS is added, because"
        in run("check", path).stdout
    )
    assert "source" not in {
        skipped.check for skipped in endmark.check(path, source=source_with(bench, chatml())).skipped
    }


class TestChosen:
    def test_a_file_and_what_follows_from_it(self, bench):
        named = {f"{KEY}.tool_use": (chatml(), T.STRING), f"{KEY}s": (["tool_use"], T.ARRAY, T.STRING)}
        template = "{# é #}\n" + chatml("<z>", "<a>") + "\n"
        (file := bench.folder / "mine.jinja").write_text(template.replace("\n", "\r\n"), encoding="utf-8-sig")
        model, output = bench.file(healthy_chat("<a>", "<z>", raw=named)), bench.folder / "out.gguf"
        assert run("fix", model, "--template", file, "-o", output).returncode == 0
        values = {key: value for key, (_, value) in read_values(output).items() if key.startswith(KEY) or "eot" in key}
        assert values == {KEY: template, "tokenizer.ggml.eot_token_id": 263}
        assert endmark.fix(output, template=file).edits == ()

    def test_what_cannot_be_used(self, bench):
        model, file = bench.file(healthy_chat()), bench.folder / "mine.jinja"
        assert_refused(run("fix", model, "--template", file), "no such file")
        assert_refused(run("fix", model, "--template", "source"), "--source")
        assert_refused(run("fix", model, "--template", "source", "--source", bench.source(healthy_chat())), "no chat")
        file.write_text("{% for %}")
        assert_refused(run("fix", model, "--template", file, "--in-place"), "does not parse")


def rendered(template, *roles):
    def refuse(message):
        raise ValueError(message)

    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(template).render(messages=messages, raise_exception=refuse)
    return text.replace("<|im_start|>", "").replace("<|im_end|>\n", ";").replace("\n\n", "+").replace("\n", " ")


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
        model, source = healthy_chat(template=template), source_with(bench, template)
        assert (bench.findings(model), bench.repair(model)) == ({rule: "note"}, {})
        output = endmark.fix(bench.file(model), lenient=True, output=bench.folder / "out.gguf").output
        assert read_values(output)[KEY][1].endswith(template)
        assert (endmark.check(output, source=source).findings, endmark.fix(output, lenient=True).edits) == ((), ())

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
        assert rendered(read_values(output)[KEY][1], *roles.split()) == expected


class TestOllama:
    @pytest.fixture
    def package(self, bench, monkeypatch):
        def package(model, **layers):
            write_ollama_model(bench.folder / "store", "m", model, **layers)
            return found(endmark.check("ollama:m"), "error", "warning")

        monkeypatch.setenv("OLLAMA_MODELS", str(bench.folder / "store"))
        return package

    def modelfile(self, bench):
        assert endmark.fix("ollama:m", output=bench.folder / "out.gguf").after.ok
        return (bench.folder / "out.Modelfile").read_text().splitlines()[1:]

    @pytest.mark.parametrize(
        ("template", "rule"), [("{{ .Prompt }}", "template-missing"), (GO_CHATML, "marker-absent")]
    )
    def test_a_template_without_the_models_markers(self, bench, package, template, rule):
        assert package(healthy_chat(), template=template, system="Hi") == {rule: "error"}
        assert self.modelfile(bench) == ["SYSTEM Hi"]

    def test_what_it_renders_is_compared(self, package):
        go = GO_CHATML.replace("fertig", "im_end")
        assert package(healthy_chat(), template=go, system="Be brief.") == {}
        assert package(healthy_chat(), template=go.replace("{{ .Role }}", "{{ .Role }} ")) == {
            "template-differs": "warning"
        }
        assert package(Model("<e>", eos="<e>"), template="{{ .Prompt }}") == {}

    def test_a_system_layer_that_displaces_the_templates_own(self, package):
        own = "{% if messages[0].role != 'system' %}<|im_start|>system\nI am Smol.<|im_end|>\n{% endif %}"
        assert package(healthy_chat(template=chatml(lead=own)), system="I am Smol.") == {}
        assert package(healthy_chat(template=chatml(lead=own)), system="Other.") == {"template-differs": "warning"}

    def test_stop_parameters_before_the_answer(self, bench, package):
        model = Model(
            "<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", eos="<|return|>", template=HARMONY
        )
        assert package(model, params={"stop": ["<|return|>", "User:"]}) == {}
        assert package(model, params={"stop": ["<|start|>", "<|message|>", "User:"]}) == {"stop-mid-turn": "error"}
        assert self.modelfile(bench) == ["PARAMETER stop User:"]
        assert package(healthy_chat(), params={"stop": ["<|im_start|>", "<|im_end|>"]}) == {}


class TestFrom:
    def test_the_tokenizer_keys_and_nothing_else(self, bench):
        old = bench.file(never_stops(name="Mine", sep=5))
        new = bench.file(never_stops(name="mine-v2", eot="<|fertig|>", tensors=["a", "b", "output.weight"]))
        before, tensors = old.read_bytes(), read_tensors(old)
        assert run("fix", old, "--from", new, "--in-place").returncode == 0
        ours, theirs = ({k: v for k, v in read_values(p).items() if k.startswith("tokenizer.")} for p in (old, new))
        assert (ours, read_values(old)["general.name"][1], read_tensors(old)) == (theirs, "Mine", tensors)
        assert endmark.fix(old, from_model=new).edits == ()
        endmark.undo(old)
        assert old.read_bytes() == before

    def test_a_renamed_token_comes_along(self, bench):
        output = endmark.fix(
            bench.file(never_stops()), from_model=bench.file(healthy_chat()), output=bench.folder / "o"
        )
        assert (output.after.findings, endmark.show(output.output).tokens[261]) == ((), "<|im_end|>")

    @pytest.mark.parametrize(
        ("other", "cause"),
        [
            (never_stops(arch="qwen3"), "architecture"),
            (never_stops(tensors={"a": (4, 4)}), "another shape"),
            (never_stops(raw={"llama.block_count": (3, T.UINT32)}), "block_count"),
            (Model(tokenizer="llama"), "tokens differ"),
            (never_stops(name="Yours"), "--force"),
        ],
    )
    def test_another_model(self, bench, other, cause):
        model = bench.file(never_stops(name="Mine"))
        before = model.read_bytes()
        assert_refused(run("fix", model, "--from", bench.file(other), "--in-place"), cause)
        assert model.read_bytes() == before
