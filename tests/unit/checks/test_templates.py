"""The rules for the chat template, `--template` and `--from`."""

import pytest
from gguf import GGUFValueType as T

import endmark
from support.bench import without_agent_notes
from support.command import assert_refused, run
from support.headers import Model, chatml, healthy_chat, never_stops, read_tensors, read_values
from support.sources import generation
from support.templates import (
    CALLS,
    DIALECT,
    INSTRUCT,
    turns,
)

KEY = "tokenizer.chat_template"
LLAMA_3 = chatml("<|eot_id|>", "<|start_header_id|>")
BODY, PROMPT = "<|im_start|>{{ m.role }}\n{{ m.content }}X<|im_end|>\n", "<|im_start|>assistant\n"
PLAIN, WITH_TOOLS = (turns(BODY.replace("X", calls), PROMPT) for calls in ("", CALLS))


def source_with(bench, template, model=None):
    return bench.source(model or healthy_chat(), eos_token="<|im_end|>", chat_template=template, files=generation(261))


class TestDiffers:
    @pytest.mark.parametrize(
        ("theirs", "ours", "chat"),
        [
            (WITH_TOOLS, PLAIN, "tool call"),
            (PLAIN, WITH_TOOLS, "tool call"),
            (chatml(), chatml("<|im_end|> "), "[user]"),
            (PLAIN, PLAIN.replace("m.content", "m.content | trim"), "blanks"),
            (PLAIN, turns(BODY.replace("X", "{{ '!' if m.role == 'tool' }}"), PROMPT), "result"),
            (chatml() + "{{ '<think></think>' if enable_thinking is false }}", chatml(), "reasoning off"),
            (WITH_TOOLS, WITH_TOOLS.replace("tojson", "tojson(ensure_ascii=true)"), "text and a tool call"),
        ],
    )
    def test_shows_the_chat(self, bench, theirs, ours, chat):
        model, source = healthy_chat(template=ours), source_with(bench, theirs)
        (finding,) = without_agent_notes(endmark.check(bench.file(model), source=source))
        assert (finding.rule, finding.severity, chat in finding.evidence) == ("template-differs", "warning", True)
        assert bench.repair(model, source=source) == {}
        repair = endmark.fix(bench.file(model), source=source, template="source", output=bench.folder / "out")
        assert without_agent_notes(repair.after) == ()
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
