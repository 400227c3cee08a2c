"""What `tests/real/test_hyperparameters.py` does not show on converted models: doubts, odd files and advice."""

import json
import shlex

import pytest

import endmark
from support.bench import found
from support.command import assert_refused, run
from support.weights import random_weights, with_lora, write_folder, write_gguf

OWN = random_weights()
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 4096}
NEWER = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}


@pytest.fixture
def check(tmp_path):
    def check(keys=None, config=None, weights=OWN, arch="llama", **options):
        """Each finding's rule, severity and fixability, and the reasons for skipping hyperparameters."""
        check.model = write_gguf(tmp_path / "m.gguf", OWN, keys=keys, arch=arch)
        check.source = write_folder(tmp_path / "source", weights, config=config)
        report = endmark.check(check.model, source=check.source, **options)
        check.findings = [each for each in report.findings if each.rule.startswith(("hyperparameter-", "key-type"))]
        rules = [(each.rule.removeprefix("hyperparameter-"), each.severity, each.fixable) for each in check.findings]
        return rules + [each.reason.partition("because ")[2] for each in report.skipped if "hyperparam" in each.reason]

    return check


@pytest.mark.parametrize(
    "config",
    [
        {},
        NEWER,
        {"rope_theta": 500000, "hidden_size": 256.0, "num_hidden_layers": 4.0},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
    ],
)
def test_healthy_in_each_spelling(check, config):
    assert check(config=config) == check({"context_length": 8192}, config) == []
    assert check({"rope.freq_base": None}, config) == [("rope-base", "error", True)]


def test_a_multimodal_config_leaves_most_to_the_defaults(check):
    text = {"hidden_size": 256, "num_hidden_layers": 4, "sliding_window": 1024, "head_dim": 64}
    keys = {"rope.freq_base": 1e6, "context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}
    config = {"model_type": "gemma3", "text_config": text}
    assert check(keys | {"attention.sliding_window": 1024}, config, arch="gemma3") == []
    assert check(keys, config, arch="gemma3") == [("sliding-window", "error", True)]


@pytest.mark.parametrize(("keys", "rule"), [(YARN, "rope-scaling"), ({"rope.freq_base": 4e6}, "rope-base")])
def test_a_longer_context_on_purpose(check, keys, rule, tmp_path):
    assert check(keys) == [(rule, "error", True)]
    assert check(keys | {"context_length": 16384}) == [(rule, "warning", False)]
    printed = run("check", check.model, "--source", check.source).stdout
    command = shlex.split(printed.partition("no long ones: endmark")[2].splitlines()[0])
    assert run(*command, cwd=tmp_path).returncode == 0
    assert endmark.diff(tmp_path / "fixed.gguf", write_gguf(tmp_path / "healthy.gguf", OWN)) == []


def test_a_relative_restores_a_lost_key_and_overrules_none(check):
    assert check({"rope.freq_base": None}, weights=with_lora(OWN)) == [("rope-base", "error", True)]
    of_the_base = {"rope.freq_base": None, "context_length": 2048}
    assert {each[1:] for each in check(of_the_base, weights=with_lora(OWN))} == {("warning", False)}
    assert check({"rope.freq_base": 1e4}, weights=with_lora(OWN)) == [("rope-base", "warning", False)]
    assert endmark.fix(check.model, source=check.source, force=True).edits == ()


@pytest.mark.parametrize(
    ("config", "arch", "reason"),
    [
        ({"model_type": "novel"}, "novel", 'no table of them for the architecture "novel"'),
        ({"model_type": "granite"}, "llama", 'the model type "granite"'),
        ({"rope_scaling": {"rope_type": "spiral"}}, "llama", 'rope_type "spiral"'),
        ({"rope_theta": "1e6"}, "llama", "rope_theta must be a number"),
        ({"rope_theta": 1e300}, "llama", "rope_theta must be a number"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "llama", "transformers 4 and 5 run different models"),
        ({"rope_parameters": [1]}, "llama", "rope_parameters must be an object"),
        ({"model_type": "mistral", "sliding_window": 1024}, "llama", "sliding window, where the source has 1024"),
    ],
)
def test_what_cannot_be_compared_is_skipped(check, config, arch, reason):
    (skipped,) = check(config=config, arch=arch)
    assert reason in skipped


def test_diff_shows_the_keys_of_an_unknown_architecture_and_of_folders(tmp_path):
    a, b = (write_gguf(tmp_path / f"{n}.gguf", OWN, arch="novel", keys={"rope.freq_base": n}) for n in (1e4, 1e6))
    c, d = (write_folder(tmp_path / str(n), config={"rope_theta": n}) for n in (1e4, 1e6))
    for one, other in (a, b), (c, d), (write_gguf(tmp_path / "m.gguf", OWN, keys={"rope.freq_base": None}), d):
        (change,) = (each for each in endmark.diff(one, other) if each.field == "hyperparameters")
        assert (change.a, change.b) == ("has 10000 as its RoPE base", "has 1000000 as its RoPE base")


def test_diff_of_an_unknown_architecture_with_its_source_raises_no_false_alarm(check):
    check(config={"model_type": "novel", "sliding_window": 64}, arch="novel")
    assert "hyperparameters" not in {each.field for each in endmark.diff(check.model, check.source)}


def test_keys_with_which_the_file_does_not_load(check):
    assert check({"rope.freq_base": 500000}) == [("key-type", "error", True)]
    assert check({"attention.layer_norm_rms_epsilon": None}) == [("norm-epsilon", "error", True)]
    assert check.findings[0].summary.startswith("the file will not load")


def test_set_outranks_the_source(check):
    assert check({"rope.freq_base": 1e4}, overrides={"rope.freq_base": 1e4}) == []
    assert endmark.fix(check.model, overrides={"llama.rope.freq_base": "1e6"}).launch_flags == {
        "llama.cpp": ("--override-kv", "llama.rope.freq_base=float:1000000")
    }
    for setting in "rope.freq_base=nan", "context_length=1.5", "rope.scaling.type=x":
        assert_refused(run("fix", check.model, "--set", setting), "is no value for this")


@pytest.mark.parametrize(
    ("parameters", "added"),
    [
        ({"rope_theta": 1e5}, {"rope_theta": 1e5}),
        ({"rope_theta": 1e4}, {}),
        (
            {"rope_theta": 1e4, "rope_type": "linear", "factor": 2},
            {"rope_theta": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        ),
    ],
)
def test_a_folder_that_transformers_4_misreads(tmp_path, parameters, added):
    folder = write_folder(tmp_path / "saved", config={"rope_theta": ..., "rope_parameters": parameters})
    before = (folder / "config.json").read_text()
    notes = [each.severity for each in endmark.check(folder).findings if each.rule == "hyperparameter-spelling"]
    assert (notes, endmark.fix(folder, in_place=True).after.findings) == (["note"] * bool(added), ())
    assert json.loads((folder / "config.json").read_text()) == json.loads(before) | added


@pytest.mark.parametrize(("model_type", "is_misread"), [("granite", True), ("bitnet", False), ("qwen3_5_text", False)])
def test_only_what_transformers_4_loads_can_be_misread(tmp_path, model_type, is_misread):
    findings = endmark.check(write_folder(tmp_path, config=NEWER | {"model_type": model_type})).findings
    assert ("hyperparameter-spelling" in {each.rule for each in findings}) == is_misread


@pytest.mark.parametrize(
    ("key", "value", "rule"),
    [
        ("rope.dimension_count", 32, "rope-dimensions"),
        ("expert_used_count", 2, "experts"),
        ("rope.freq_base", 0.0, "rope-base"),
    ],
)
def test_a_value_that_cannot_run_is_found_and_never_written(tmp_path, key, value, rule):
    report = endmark.check(write_gguf(tmp_path / "bad.gguf", OWN, keys={key: value}))
    assert found(report, "error") == {f"hyperparameter-{rule}": "error"}
    assert_refused(
        run("fix", write_gguf(tmp_path / "m.gguf", OWN), "--set", f"{key}={value}"), "keep the model from running"
    )


@pytest.mark.parametrize("config", [{"head_dim": 128}, {"model_type": "mixtral"}])
def test_a_config_that_does_not_fit_the_file(check, config):
    (skipped,) = check(config=config)
    assert skipped.startswith("the source does not fit the GGUF")


def test_rope_scaling_that_was_added_to_a_newer_config(check):
    config = NEWER | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}
    assert check(YARN, config) == [("spelling", "warning", False)]
    assert found(endmark.fix(check.source, in_place=True).before, "error") == {"hyperparameter-spelling": "error"}
    assert endmark.check(check.model, source=check.source).findings == ()


def test_a_folder_whose_spellings_disagree(tmp_path):
    folder = write_folder(tmp_path, config={"rope_parameters": {"rope_theta": 1e4}})
    assert found(endmark.check(folder), "warning") == {"hyperparameter-spelling": "warning"}


def test_from_says_how_to_take_the_hyperparameters_too(tmp_path):
    old, new = (
        write_gguf(tmp_path / "old.gguf", OWN, keys={"rope.freq_base": None}),
        write_gguf(tmp_path / "new.gguf", OWN),
    )
    printed = run("fix", old, "--from", new).stdout
    again = run(*shlex.split(printed.partition("take these too: endmark")[2].splitlines()[0]), cwd=tmp_path)
    assert ("not-taken" in again.stdout, endmark.diff(tmp_path / "fixed.gguf", new)) == (False, [])
