"""Checking and repairing a source folder."""

import json
import os
import shlex
import shutil
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import endmark
from endmark.formats.hf.files import Folder
from endmark.repair.folder.diff import unified_diff
from endmark.repair.folder.json_text import with_value
from support.bench import found
from support.command import assert_refused, run
from support.folders import CONFIG, everything_in, never_stopping_folder, write_weights
from support.headers import chatml, healthy_chat, never_stops
from support.hub import Hub
from support.retrievers import qwen3_embedding
from support.sources import generation
from support.templates import REFUSES_LATE_SYSTEM, turns

ENGINES = ("vllm", "transformers", "mlx-lm", "sglang")
NO_GENERATION = {"generation_config.json": None}
ADAPTER = NO_GENERATION | {"config.json": None, "adapter_config.json": {"base_model_name_or_path": "/absent/base-it"}}
VISION = NO_GENERATION | {
    "config.json": {"model_type": "idefics3", "text_config": CONFIG | {"top_k": 5, "max_length": 20}},
    "chat_template.json": {"chat_template": chatml("<|fertig|>")},
}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and fork")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path_factory.mktemp("cache") / "with a blank"))


@pytest.fixture
def folder(tmp_path):
    return never_stopping_folder(tmp_path / "model")


def read(path):
    return json.loads(path.read_text(encoding="utf-8-sig"))


def changed(folder, **options):
    """The files that a repair in place changes, once the promises that hold for every repair are checked."""
    before = everything_in(folder)
    dry = endmark.fix(folder, **options)
    assert everything_in(folder) == before
    repair = endmark.fix(folder, in_place=True, **options)
    after = everything_in(folder)
    assert (repair.diff, repair.after.ok, endmark.fix(folder, in_place=True, **options).edits) == (dry.diff, True, ())
    assert endmark.check(folder, engines=options.get("engines", ()), overrides=options.get("overrides")) == repair.after
    endmark.undo(folder)
    assert everything_in(folder) == before
    endmark.fix(folder, in_place=True, **options)
    return {name for name in {*before, *after} if before.get(name) != after.get(name) and not name.startswith(".cache")}


class TestCheck:
    @pytest.mark.parametrize(
        ("files", "eos", "running_on"),
        [
            ({}, "<|endoftext|>", ENGINES),
            ({}, "<|fertig|>", ("transformers",)),
            (generation([259, 261]), "<|endoftext|>", ()),
            ({"config.json": CONFIG | {"eos_token_id": 261}}, "<|endoftext|>", ("vllm", "transformers", "mlx-lm")),
            (NO_GENERATION | {"config.json": CONFIG | {"eos_token_id": [259, 261]}}, "<|endoftext|>", ()),
            (NO_GENERATION | {"config.json": {"text_config": {"eos_token_id": 261}}}, "<|endoftext|>", ("mlx-lm",)),
            (ADAPTER, "<|endoftext|>", ("vllm", "mlx-lm", "sglang")),
            (ADAPTER, "<|fertig|>", ()),
        ],
    )
    def test_each_engine_reads_its_own_files(self, tmp_path, files, eos, running_on):
        report = endmark.check(never_stopping_folder(tmp_path, files, eos_token=eos))
        errors = [finding for finding in report.findings if finding.severity == "error"]
        assert {(f.rule, name) for f in errors for name in f.engines} == {("stop-missing", name) for name in running_on}

    def test_an_adapter_of_a_chat_model_is_a_doubt(self, bench):
        source = bench.source(healthy_chat(), eos_token="<|endoftext|>", chat_template=chatml(), files=ADAPTER)
        assert found(endmark.check(source), "error", "warning") == {"stop-missing": "warning"}

    def test_the_template(self, bench):
        parts = {"eos_token": "<|im_end|>", "files": generation(261)}
        assert found(endmark.check(bench.source(healthy_chat(), **parts)), "warning") == {"template-missing": "warning"}
        foreign = bench.source(healthy_chat(), chat_template=chatml("<|eot_id|>", "<|start_header_id|>"), **parts)
        assert found(endmark.check(foreign), "error") == {"marker-absent": "error"}

    def test_embedding_rows_come_from_the_weights_header(self, tmp_path):
        folder = never_stopping_folder(tmp_path / "repo", generation([259, 261]), pad_token="<|fertig|>")
        write_weights(folder / "model.safetensors", 262)
        assert endmark.check(folder).ok
        write_weights(folder / "model.safetensors", 261)
        with Hub(tmp_path / "home") as hub:
            hub.publish("org/repo", folder)
            result = run("check", "org/repo", env=hub.env)
        assert (result.returncode, "261 rows, so there is no row for <|fertig|>" in result.stdout) == (1, True)
        assert hub.sent < 600_000 < (folder / "model.safetensors").stat().st_size

    def test_a_pad_token_that_loading_appends(self, tmp_path):
        folder = never_stopping_folder(tmp_path, generation([259, 261]), pad_token="<pad>")
        assert found(endmark.check(folder), "error") == {"tokenizer-rows": "error"}
        write_weights(folder / "model.safetensors", 263)
        assert endmark.check(folder).ok

    def test_a_source_beside_its_gguf(self, folder):
        write_weights(folder / "model.safetensors", 262)
        never_stops(eot="<|fertig|>").write(folder / "model.gguf")
        assert f"was not checked; name {folder / 'config.json'}" in run("check", folder / "model.gguf").stdout
        before = everything_in(folder)
        assert [run(*words, folder / "config.json").returncode for words in (["check"], ["fix", "--in-place"])] == [
            1,
            0,
        ]
        assert (run("undo", folder / "config.json").returncode, everything_in(folder)) == (0, before)

    def test_the_command_that_it_prints_works(self, folder, tmp_path):
        result = run("check", folder)
        assert result.returncode == 1
        assert run(*shlex.split(result.stdout.partition("To repair: endmark")[2]), cwd=tmp_path).returncode == 0
        assert run("check", tmp_path / "fixed").returncode == 0


class TestRepair:
    def test_a_dry_run_shows_the_diff(self, folder):
        result = run("fix", folder)
        assert (result.returncode, '- "eos_token_id": 259,\n+ "eos_token_id": [259, 261],' in result.stdout) == (
            1,
            True,
        )

    @pytest.mark.parametrize("style", [{}, {"newline": "\r\n"}])
    def test_every_other_byte_stays(self, folder, style):
        path, text = folder / "generation_config.json", '{\n\t"z": 1.0e0,\n\t"eos_token_id" : ID,\n\t"a": "\\u00e9"\n}'
        path.write_text(text.replace("ID", "[259, 261]"), **style)
        expected = path.read_bytes()
        path.write_text(text.replace("ID", "259"), **style)
        assert (changed(folder), path.read_bytes()) == ({"generation_config.json"}, expected)

    def test_without_a_generation_config_the_sampling_defaults_go_along(self, tmp_path):
        assert changed(folder := never_stopping_folder(tmp_path, VISION)) == {"generation_config.json"}
        assert read(folder / "generation_config.json") == {"eos_token_id": [259, 261], "top_k": 5}

    @pytest.mark.parametrize(("files", "engines"), [(ADAPTER, []), ({}, ["all"])])
    def test_where_only_the_tokenizers_eos_counts(self, tmp_path, files, engines):
        files = files | {"special_tokens_map.json": {"eos_token": {"content": "<|endoftext|>", "lstrip": False}}}
        folder = never_stopping_folder(tmp_path, files, chat_template=chatml("<|fertig|>", lead="{{ eos_token }}"))
        before = endmark.show(folder).contract.template
        assert {"tokenizer_config.json", "special_tokens_map.json"} <= changed(folder, engines=engines)
        assert read(folder / "special_tokens_map.json") == {"eos_token": {"content": "<|fertig|>", "lstrip": False}}
        assert endmark.show(folder).contract.template == before

    def test_check_says_what_conversion_will_lose(self, folder):
        (finding,) = (f for f in endmark.fix(folder).after.findings if "llama.cpp" in f.engines)
        assert (finding.severity, finding.summary.startswith("once converted, answers will not stop")) == (
            "warning",
            True,
        )

    def test_a_stale_id(self, tmp_path):
        files = generation([2, 261, 259]) | {"config.json": CONFIG | {"eos_token_id": 2}}
        assert changed(folder := never_stopping_folder(tmp_path, files)) == {"generation_config.json", "config.json"}
        assert [read(folder / name)["eos_token_id"] for name in ("generation_config.json", "config.json")] == [
            [261, 259],
            259,
        ]

    def test_set(self, bench, folder):
        assert changed(folder, overrides={"eot": "<|im_start|>", "pad": 259}) == {
            "generation_config.json",
            "tokenizer_config.json",
        }
        assert read(folder / "generation_config.json")["eos_token_id"] == [259, 260, 261]
        assert_refused(run("fix", folder, "--set", "fim_pre=260", "--in-place"), "no place")
        embedder = bench.source(qwen3_embedding(), eos_token="<|endoftext|>", pooling="mean")
        changed(embedder, overrides={"add_eos": True, "pooling": "last"})
        assert (endmark.show(embedder).contract.suffix, endmark.show(embedder).contract.pooling) == ((259,), "last")

    def test_a_template_goes_wherever_a_loader_looks(self, tmp_path):
        folder, template = never_stopping_folder(tmp_path / "model", VISION), chatml("<|endoftext|>")
        (tmp_path / "mine.jinja").write_text(template)
        assert {"chat_template.json", "tokenizer_config.json"} <= changed(folder, template=tmp_path / "mine.jinja")
        assert {read(folder / f"{stem}.json")["chat_template"] for stem in ("chat_template", "tokenizer_config")} == {
            template
        }

    def test_lenient(self, bench):
        folder = bench.source(healthy_chat(), eos_token="<|im_end|>", files=generation(261))
        (folder / "chat_template.jinja").write_text(REFUSES_LATE_SYSTEM)
        assert changed(folder, lenient=True) == {"chat_template.jinja"}
        assert [finding.rule for finding in endmark.check(folder).findings] == ["template-ignores-tools"]

    def test_a_copy(self, folder, tmp_path):
        write_weights(folder / "model.safetensors", 262)
        before, copy = everything_in(folder), tmp_path / "copy"
        assert (run("fix", folder, "-o", copy).returncode, everything_in(folder)) == (0, before)
        assert [name for name, data in everything_in(copy).items() if data != before[name]] == [
            "generation_config.json"
        ]
        assert (everything_in(copy).keys(), (copy / "model.safetensors").stat().st_nlink) == (before.keys(), 1)
        assert_refused(run("fix", folder, "-o", copy), "--force")
        assert_refused(run("fix", folder, "-o", folder / "in"), "own folder")
        (copy / "chat_template.jinja").write_text(chatml())
        assert_refused(run("fix", folder, "-o", copy, "--force"), "chat_template.jinja is not part")

    def test_a_generation_config_that_the_engines_ignore(self, tmp_path):
        folder = never_stopping_folder(tmp_path, generation([259, 261]))
        clean = (path := folder / "generation_config.json").read_bytes()
        path.write_bytes(b"\xef\xbb\xbf" + clean)
        assert found(endmark.check(folder), "error") == {"source-malformed": "error", "stop-missing": "error"}
        assert (changed(folder), path.read_bytes()) == ({"generation_config.json"}, clean)

    def test_a_length_that_is_no_number(self, tmp_path):
        folder = never_stopping_folder(tmp_path, generation([259, 261]), model_max_length="N/A")
        assert (endmark.fix(folder).edits, found(endmark.check(folder), "error")) == ((), {"source-malformed": "error"})

    def test_the_diff_of_a_large_file_has_its_line_numbers(self, tmp_path):
        old = [str(number % 7) for number in range(200_000)]
        (tmp_path / "a.json").write_text("\n".join(old))
        new = "\n".join([*old[:100_000], "new", *old[100_001:]]).encode()
        lines = list(unified_diff(Folder(tmp_path), {"a.json": new}))
        assert lines[2:] == ["@@ -99999,5 +99999,5 @@", " 3", " 4", "-5", "+new", " 6", " 0"]

    def test_a_file_that_does_not_parse(self, folder):
        (folder / "config.json").write_text('{"a": 1,}')
        before = everything_in(folder)
        assert_refused(run("fix", folder, "--in-place"), "config.json is not valid JSON")
        assert everything_in(folder) == before

    @posix
    def test_nothing_is_written_through_a_link(self, tmp_path):
        cached = never_stopping_folder(tmp_path / "models--org--repo" / "snapshots" / "1")
        before = everything_in(cached)
        assert_refused(run("fix", cached, "--in-place"), "-o fixed")
        shutil.copytree(cached, tmp_path / "links", copy_function=os.symlink)
        assert (changed(tmp_path / "links"), everything_in(cached)) == ({"generation_config.json"}, before)


@given(
    st.recursive(
        st.none() | st.integers() | st.text('a",:{}\\ '),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('k":'), inner),
        max_leaves=6,
    ),
    st.sampled_from([None, 2]),
)
def test_a_value_is_set_whatever_surrounds_it(other, indent):
    for document in {"a": other}, {"a": other, "k": {"k": 1}, "z": other}:
        assert json.loads(with_value(json.dumps(document, indent=indent), ["k"], other)) == document | {"k": other}


class TestProcessorTemplate:
    """The tokenizer's template ends on the EOS, and the processor's on a token that nothing stops on."""

    def folder(self, path, files=VISION, template=None):
        files = files | {"chat_template.json": {"chat_template": template or chatml("<|fertig|>")}} | generation(259)
        return never_stopping_folder(path, files, chat_template=chatml("<|endoftext|>"))

    def test_each_engine_is_held_to_its_own(self, tmp_path):
        folder = self.folder(tmp_path)
        assert [name for name in ENGINES if endmark.check(folder, engines=[name]).ok] == ["mlx-lm"]
        assert "in chat_template.json" in endmark.check(folder).findings[0].evidence
        assert changed(folder) == {"generation_config.json"}

    def test_without_a_processor_nothing_reads_it(self, tmp_path):
        assert endmark.check(self.folder(tmp_path, {})).findings == ()

    def test_its_other_faults(self, tmp_path):
        folder = self.folder(tmp_path, template=chatml("<|eot_id|>", "<|start_header_id|>"))
        assert found(endmark.check(folder), "error") == {"marker-absent": "error"}

    def test_a_prelude_goes_before_the_one_that_needs_it(self, tmp_path):
        folder = self.folder(tmp_path, template=REFUSES_LATE_SYSTEM.replace("<|im_end|>", "<|endoftext|>"))
        assert changed(folder, lenient=True) == {"chat_template.json"}

    def test_a_new_eos_leaves_it_its_own(self, tmp_path):
        folder = self.folder(tmp_path, template=(own := chatml("<|fertig|>", lead="{{ eos_token }}")))
        changed(folder, overrides={"eos": 261})
        assert read(folder / "chat_template.json")["chat_template"] == f'{{% set eos_token = "<|endoftext|>" %}}\n{own}'

    @pytest.mark.parametrize(
        ("files", "severity", "engines"), [(VISION, "warning", {"mlx-lm"}), ({}, "error", ENGINES)]
    )
    def test_where_it_is_the_only_one(self, tmp_path, files, severity, engines):
        files = files | {"chat_template.json": VISION["chat_template.json"]} | generation([259, 261])
        folder = never_stopping_folder(tmp_path, files, chat_template=None)
        (finding,) = (each for each in endmark.check(folder).findings if each.rule == "template-missing")
        assert (finding.severity, set(finding.engines)) == (severity, set(engines))
        assert changed(folder) == {"tokenizer_config.json"}


class TestSglang:
    def test_it_reads_a_gguf_that_has_no_files_beside_it(self, bench, folder):
        model = never_stops(eot="<|fertig|>")
        assert bench.errors(model, engines=["sglang"]) == {"stop-missing"}
        assert bench.repair(model, engines=["sglang"])["eos_token_id"] == 261
        assert endmark.check(bench.repaired, source=folder, engines=["sglang"]).ok
        assert not endmark.check(shutil.copy(bench.repaired, folder), engines=["sglang"]).ok

    @pytest.mark.parametrize("end", ["<|eom_id|>", "<|content_model_end_sampling|>", "<|ifm|im_end|>"])
    def test_it_stops_on_some_names(self, bench, end):
        model = healthy_chat(end, template=chatml(end))
        source = bench.source(model, eos_token="<|endoftext|>", chat_template=chatml(end), files=generation(259))
        for name in source, bench.file(model):
            assert model[end] in endmark.show(name).engines["sglang"].stop


class TestUndo:
    def test_after_several_repairs(self, folder):
        before = everything_in(folder)
        assert (
            run("fix", folder, "--in-place").returncode
            == run("fix", folder, "--in-place", "--engine", "all").returncode
            == 0
        )
        assert (run("undo", folder).returncode, everything_in(folder)) == (0, before)
        assert_refused(run("undo", folder), "nothing to undo")

    def test_it_keeps_what_the_user_changed_since(self, folder):
        endmark.fix(folder, in_place=True)
        (folder / "generation_config.json").write_text('{"top_k": 1}')
        assert_refused(run("undo", folder), "generation_config.json changed since")

    def test_a_record_cannot_reach_outside(self, folder):
        endmark.fix(folder, in_place=True)
        (record,) = folder.rglob(".endmark-undo")
        record.write_text(record.read_text().replace("generation_config", "../outside"))
        assert_refused(run("undo", folder), "damaged")

    def test_a_stored_record_of_version_1(self, tmp_path):
        stored = json.loads((Path(__file__).parents[2] / "data" / "folder-record-1.json").read_text(encoding="utf-8"))
        for name, text in stored["repaired"].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        endmark.undo(tmp_path)
        assert everything_in(tmp_path) == {name: text.encode() for name, text in stored["original"].items()}

    @posix
    @pytest.mark.parametrize("killed", ["fix", "undo"])
    def test_a_kill_at_any_write(self, tmp_path, killed):
        template = turns("<|im_start|>{{ m.content }}<|fertig|>", "<|im_start|>", lead="{{ eos_token }}")
        start = never_stopping_folder(tmp_path / "start", NO_GENERATION, chat_template=None)
        (start / "chat_template.jinja").write_text(template)
        original, options = everything_in(start), {"in_place": True, "overrides": {"eos": 261}}
        endmark.fix(done := shutil.copytree(start, tmp_path / "done"), **options)
        action = partial(endmark.fix, **options) if killed == "fix" else endmark.undo
        for step in count():
            folder = shutil.copytree(start if killed == "fix" else done, tmp_path / str(step))
            if not is_killed_at(step, action, folder):
                break
            if list((other := shutil.copytree(folder, tmp_path / f"{step}b")).rglob(".endmark-undo")):
                endmark.undo(other)
            assert own_files(other) == original
            endmark.fix(folder, **options)
            assert own_files(folder) == own_files(done) != original
            endmark.undo(folder)
            assert everything_in(folder) == original
        assert step > 8


def own_files(folder):
    return {name: data for name, data in everything_in(folder).items() if not name.startswith(".cache")}


def is_killed_at(step, action, folder):
    """In a fork, which dies without unwinding before its `step`th flush, rename or removal."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    steps = count()

    def dying(call):
        return lambda *arguments: os._exit(9) if next(steps) == step else call(*arguments)

    try:
        os.fsync, os.replace = dying(os.fsync), dying(os.replace)
        action(folder)
        os._exit(0)
    finally:
        os._exit(1)


class TestLaunchFlags:
    def test_for_a_gguf(self, bench):
        model = bench.file(never_stops())
        assert "llama.cpp with: --override-kv tokenizer.ggml.eot_token_id=int:261\n" in run("fix", model).stdout
        (bench.folder / "mine.jinja").write_text(chatml("<|endoftext|>"))
        printed = run("fix", model, "--template", bench.folder / "mine.jinja").stdout
        flag, file = shlex.split(printed.partition("llama.cpp with:")[2])
        assert (flag, Path(file).read_text()) == ("--chat-template-file", chatml("<|endoftext|>"))

    def test_none_where_they_cannot_say_it_all(self, bench):
        model = never_stops()
        model.types[260] = 1
        assert endmark.fix(bench.file(model)).launch_flags == endmark.fix(bench.file(healthy_chat())).launch_flags == {}

    def test_for_a_folder(self, bench, folder):
        flags = endmark.fix(folder).launch_flags
        assert flags["sglang"] == ("--json-model-override-args", '{"eos_token_id": [259, 261]}')
        assert "Only mlx_lm.generate takes --extra-eos-token" in run("fix", folder).stdout
        assert (flags["mlx-lm"], flags["vllm"][0]) == (("--extra-eos-token", "<|fertig|>"), "--generation-config")
        assert (
            read(Path(flags["vllm"][1], "generation_config.json")).items()
            >= {"temperature": 0.6, "eos_token_id": [259, 261]}.items()
        )
        assert endmark.fix(bench.file(never_stops()), source=folder, engines=["vllm"]).launch_flags == {
            "vllm": flags["vllm"]
        }
