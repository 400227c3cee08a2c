"""Writing a repaired copy, and `--set`."""

import errno
import os
import shutil
import sys

import gguf
import pytest
from gguf import GGUFValueType as T
from hypothesis import given, settings

import endmark
from support.command import assert_refused, run
from support.headers import changed_keys, healthy_chat, never_stops, read_values
from support.retrievers import qwen3_embedding
from support.settling import CASES, assert_settles_and_loses_no_stop


@pytest.fixture
def broken(tmp_path):
    return never_stops().write(tmp_path / "broken.gguf")


def test_a_dry_run_prints_the_edits_and_writes_nothing(broken):
    before = broken.read_bytes()
    result = run("fix", broken)
    assert (result.returncode, "tokenizer.ggml.eot_token_id = 261" in result.stdout) == (1, True)
    assert (list(broken.parent.iterdir()), broken.read_bytes()) == ([broken], before)


def test_overwriting_needs_force(broken, tmp_path):
    output = tmp_path / "fixed.gguf"
    output.write_text("precious")
    assert_refused(run("fix", broken, "-o", output), "--force")
    assert output.read_text() == "precious"
    assert run("fix", broken, "-o", output, "--force").returncode == 0
    assert changed_keys(broken, output) == {"eot_token_id": 261}


def test_outputs_that_cannot_be(broken, tmp_path):
    assert_refused(run("fix", broken, "-o", broken, "--force"), "the model itself")
    assert_refused(run("fix", broken, "-o", tmp_path, "--force"), "not a regular file")
    assert_refused(run("fix", broken, "-o", tmp_path / "absent" / "x.gguf"), "cannot write")
    assert_refused(run("fix", broken, "-o", "."), "not a regular file")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_write_that_fails_halfway_leaves_nothing(tmp_path):
    import resource

    model = never_stops(tensors={"a": (512, 512)}).write(tmp_path / "broken.gguf")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))  # noqa: E731
    assert_refused(run("fix", model, "-o", tmp_path / "out.gguf", preexec_fn=limit), "cannot write")
    assert list(tmp_path.iterdir()) == [model]


def test_a_full_disk_is_refused_up_front(broken, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(endmark.EndmarkError, match="no space left"):
        endmark.fix(broken, output=tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [broken]


def test_the_copy_is_the_same_where_the_kernel_cannot_make_it(broken, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "cross-device link")

    endmark.fix(broken, output=tmp_path / "kernel.gguf")
    monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    progress = []
    endmark.fix(broken, output=tmp_path / "plain.gguf", progress=lambda *done: progress.append(done))
    assert (tmp_path / "plain.gguf").read_bytes() == (tmp_path / "kernel.gguf").read_bytes()
    assert progress[-1] == (64, 64)


def test_a_big_endian_file_stays_so(tmp_path):
    model = never_stops().write(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG)
    endmark.fix(model, output=tmp_path / "out.gguf")
    assert changed_keys(model, tmp_path / "out.gguf") == {"eot_token_id": 261}
    assert gguf.GGUFReader(tmp_path / "out.gguf").endianess == gguf.GGUFEndian.BIG


@pytest.mark.parametrize(
    ("name", "value", "key", "expected"),
    [
        ("tokenizer.ggml.eot_token_id", "259", "tokenizer.ggml.eot_token_id", ([T.UINT32], 259)),
        ("eom_token_id", "<|endoftext|>", "tokenizer.ggml.eom_token_id", ([T.UINT32], 259)),
        ("pad", 0, "tokenizer.ggml.padding_token_id", ([T.UINT32], 0)),
        ("sep_token", "yes", "tokenizer.ggml.seperator_token_id", ([T.UINT32], 257)),
        ("add_bos_token", "False", "tokenizer.ggml.add_bos_token", ([T.BOOL], False)),
        ("add_eos", True, "tokenizer.ggml.add_eos_token", ([T.BOOL], True)),
        ("pooling", "last", "llama.pooling_type", ([T.UINT32], 3)),
        ("llama.pooling_type", "1", "llama.pooling_type", ([T.UINT32], 1)),
    ],
)
def test_set_writes_the_right_type(bench, name, value, key, expected):
    assert len(bench.repair(healthy_chat(), overrides={name: value})) == 1
    assert read_values(bench.repaired)[key] == expected


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("eos=262", "outside the vocabulary"),
        ("eos=-1", "outside the vocabulary"),
        ("eos=<|nope|>", "no token"),
        ("add_eos_token=maybe", "true or false"),
        ("pooling=max", "takes one of"),
        ("general.name=x", "cannot change"),
        ("eos", "KEY=VALUE"),
    ],
)
def test_set_refuses(broken, tmp_path, setting, cause):
    assert_refused(run("fix", broken, "--set", setting, "-o", tmp_path / "out.gguf"), cause)
    assert list(tmp_path.iterdir()) == [broken]


def test_set_outranks_the_source_and_the_family(bench):
    model = qwen3_embedding()
    options = {"source": bench.source(model, single="$A <|endoftext|>", pooling="lasttoken")}
    assert bench.repair(model, overrides={"add_eos": False, "pooling": "mean"}, **options) == {
        "add_eos_token": False,
        "qwen3.pooling_type": 1,
    }
    assert bench.contract(model, overrides={"eos": "<|im_end|>"}, **options).suffix == (261,)


def test_set_says_which_stop_it_displaces(bench):
    repair = endmark.fix(bench.file(healthy_chat("<x>", "<y>", eot="<x>")), overrides={"eot": "<y>"})
    assert repair.notes == ("Generation would no longer stop on <x> (262).",)


def test_check_holds_the_file_to_what_set_says(bench):
    assert bench.errors(healthy_chat("<x>"), overrides={"eot": "<x>"}) == {"stop-missing"}


@settings(max_examples=40)
@given(CASES)
def test_any_repair_settles_and_loses_no_stop(tmp_path_factory, case):
    assert_settles_and_loses_no_stop(tmp_path_factory.mktemp("settles"), *case)


def test_one_repair_for_all_engines_makes_no_edit_that_another_covers(bench):
    assert bench.repair(never_stops(), engines=["all"]) == {"eos_token_id": 261, "eot_token_id": 259}
