"""Each row of the table of hyperparameters, on a model from llama.cpp's converter, in llama.cpp and transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import endmark
from endmark.backends.reference_model import from_gguf, logprobs_after
from endmark.locate.loader import load_one
from endmark.models.hyperparameters import ARCHITECTURES, CONFIG_DEFAULTS
from support import real_models
from support.architectures import CONFIGS, CONTEXT, EMBEDDER, tiny
from support.engines import llama_server
from support.real_models import E5, MINILM, MS_MARCO, MULTILINGUAL, ROBERTA, SMOL_VLM, XLM_R, converted, rewrite
from support.tiny_models import quick_values, tiny_cased_bert, variant
from support.warm import serving
from support.weights import typed

IDS = np.random.default_rng(0).integers(3, 300, 200).tolist()
BASE, EPSILON = {"rope.freq_base": None}, {"attention.layer_norm_rms_epsilon": 1e-6}
WINDOW, USED = "attention.sliding_window", {"expert_used_count": 1}
UNSCALED = {"rope.scaling.type": None, "rope.scaling.factor": None}
WEIGHTS = [("experts", {"expert_weights_scale": None}), ("experts", {"expert_weights_norm": None})]
# For each model: a rule, and the keys to spoil for it. None removes a key.
SPOILS = {
    "llama": [("rope-base", BASE), ("norm-epsilon", EPSILON), ("rope-scaling", {"rope.scaling.factor": 2.0})],
    "llama linear": [("rope-scaling", UNSCALED), ("rope-scaling", {"rope.scaling.type": "none"})],
    "llama llama3": [("rope-base", BASE)],
    "mistral": [("rope-base", BASE), ("rope-scaling", {"rope.scale_linear": 2.0})],
    "mixtral": [("experts", USED)],
    "ministral3": [("rope-scaling", {"rope.scaling.yarn_log_multiplier": None})],
    "qwen2": [("rope-base", BASE), ("norm-epsilon", EPSILON)],
    "qwen2 yarn": [
        ("rope-scaling", UNSCALED),
        ("rope-scaling", {"rope.scaling.type": None}),
        ("rope-scaling", {"rope.scaling.original_context_length": None}),
        ("rope-scaling", {"rope.scaling.attn_factor": 1.5}),
    ],
    "qwen2_moe": [("experts", USED)],
    "qwen3": [("rope-base", BASE)],
    "qwen3_moe": [("experts", USED)],
    "gemma": [("rope-base", {"rope.freq_base": 300.0})],
    "gemma2": [
        ("sliding-window", {WINDOW: None}),
        ("softcap", {"attn_logit_softcapping": None}),
        ("softcap", {"final_logit_softcapping": None}),
    ],
    "gemma3_text": [
        ("rope-base", BASE),
        ("rope-base", {"rope.freq_base_swa": None}),
        ("sliding-window", {WINDOW: 32}),
        ("sliding-window", {WINDOW: None}),
        ("softcap", {"final_logit_softcapping": None}),
    ],
    "gemma3_text linear": [("rope-scaling", UNSCALED), ("softcap", {"final_logit_softcapping": 3.0})],
    "phi3": [("rope-base", BASE), ("rope-dimensions", {"rope.dimension_count": 16})],
    "phi3 longrope": [
        ("rope-scaling", {"rope.scaling.attn_factor": None}),
        ("rope-scaling", {"rope.scaling.original_context_length": None}),
    ],
    "glm4": [("rope-dimensions", {"rope.dimension_count": None})],
    "glm4_moe": [("experts", {"expert_gating_func": 1}), *WEIGHTS],
    "deepseek_v3": [
        ("experts", {"expert_gating_func": None}),
        ("rope-scaling", {"rope.scaling.yarn_log_multiplier": None}),
        *WEIGHTS,
    ],
}


def spoiled(model, target, changes):
    architecture = quick_values(model)["general.architecture"][1]
    removed = dict.fromkeys(f"{architecture}.{key}" for key in changes)
    return rewrite(model, target, removed, typed(architecture, changes))


def about_hyperparameters(report):
    """The errors by their rules, and any other finding or skip as it is."""
    found = [
        each for each in report.findings if each.rule.startswith("hyperparameter-") or each.rule == "source-relative"
    ]
    skipped = [each for each in report.skipped if "hyperparameters" in each.reason or each.check == "source-unproved"]
    return [each.rule.removeprefix("hyperparameter-") if each.severity == "error" else each for each in found] + skipped


def in_transformers(source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return torch.log_softmax(model(torch.tensor([IDS])).logits[0, -1], -1).numpy()


def error_of(server, right):
    """The largest error among the 20 highest log-probabilities after `IDS`."""
    body = {"prompt": IDS, "n_predict": 1, "n_probs": 20, "logit_bias": [[40, 1000]], "temperature": 0}
    top = server.post("/completion", json=body).json()["completion_probabilities"][0]["top_logprobs"]
    return max(abs(each["logprob"] - right[each["id"]]) for each in top)


def error_in_llama_cpp(model, right):
    with llama_server(model, "-c", CONTEXT, "-np", 1, "-t", 1, "--no-warmup", "-fit", "off") as server:
        return error_of(server, right)


def test_each_row_has_a_model():
    types = {name.split()[0] for name in CONFIGS}
    assert CONFIG_DEFAULTS.keys() - types == set(ARCHITECTURES["bert"].model_types)
    converted_to = {quick_values(tiny(name)[0])["general.architecture"][1] for name in CONFIGS}
    assert (ARCHITECTURES.keys() - converted_to, CONFIGS.keys() - SPOILS.keys()) == ({"bert"}, {EMBEDDER})


@pytest.mark.parametrize("model_type", CONFIG_DEFAULTS)
def test_the_defaults_are_those_of_transformers(model_type):
    config = AutoConfig.for_model(model_type, use_sliding_window=True).to_dict() | {"use_sliding_window": False}
    rope = config.get("rope_parameters") or {}
    config |= rope.get("full_attention", rope)
    config["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
    # These have no setting: the model's code has the value. Ministral's default is a whole `rope_parameters`.
    config = {"scoring_func": "sigmoid", "layer_norm_eps": 1e-12} | config
    ours = dict(CONFIG_DEFAULTS[model_type]) | ({"rope_theta": 1e6} if model_type == "ministral3" else {})
    assert {key: config[key] for key in ours} == ours


@pytest.mark.parametrize("name", SPOILS)
def test_a_row(name, tmp_path):
    (model, source), fixed = tiny(name), tmp_path / "fixed.gguf"
    right = in_transformers(source)
    assert about_hyperparameters(endmark.check(model, source=source)) == []
    assert (healthy := error_in_llama_cpp(model, right)) < 0.02
    for rule, changes in SPOILS[name]:
        broken = spoiled(model, tmp_path / "broken.gguf", changes)
        assert about_hyperparameters(endmark.check(broken, source=source)) == [rule], changes
        assert {change.field for change in endmark.diff(broken, model)} == {"hyperparameters"}, changes
        assert error_in_llama_cpp(broken, right) > max(0.02, 3 * healthy), changes
        assert about_hyperparameters(endmark.fix(broken, source=source, output=fixed, force=True).after) == []
        assert error_in_llama_cpp(fixed, right) == pytest.approx(healthy, abs=1e-3), changes
        assert "hyperparameters" not in {change.field for change in endmark.diff(fixed, model)}
    shorter = spoiled(model, tmp_path / "broken.gguf", {"context_length": 128})
    assert about_hyperparameters(endmark.check(shorter, source=source)) == ["context"]


@pytest.mark.parametrize("name", [name for name in SPOILS if name != "ministral3"])  # transformers 4 lacks that.
def test_both_spellings_mean_the_same(name, tmp_path):
    model, saved = tiny(name)
    endmark.fix(saved, output=(both := tmp_path / "both"))
    assert "hyperparameter-spelling" not in {each.rule for each in endmark.check(both).findings}
    assert np.array_equal(in_transformers(both), right := in_transformers(saved))
    # transformers 5 still reads the older spelling, as version 4 does.
    config = json.loads((both / "config.json").read_text())
    del config["rope_parameters"]
    (both / "config.json").write_text(json.dumps(config))
    assert np.array_equal(in_transformers(both), right)
    assert about_hyperparameters(endmark.check(model, source=both)) == []


@pytest.mark.parametrize(
    "name", ["llama llama3", "mistral", "qwen2 yarn", "qwen3", "qwen3_moe", "gemma2", "phi3 longrope"]
)
def test_the_reference_for_logprobs_is_the_source_with_the_ggufs_weights(name):
    model, source = tiny(name)
    loaded = load_one(model, source, None, None).loaded
    found = logprobs_after(from_gguf(loaded.source, model, loaded.metadata), IDS, [len(IDS)])[0]
    assert found == pytest.approx(in_transformers(source), abs=1e-4)


def test_frequency_factors_need_a_new_conversion(tmp_path):
    source = variant(tiny("llama llama3")[1], tmp_path / "source")
    (finding,) = (each for each in endmark.check(tiny("llama")[0], source=source).findings if each.severity == "error")
    assert (finding.rule, finding.fixable) == ("hyperparameter-rope-scaling", False)
    assert "convert the model again" in finding.cure


@pytest.mark.parametrize("repo", [MINILM, E5, MS_MARCO, MULTILINGUAL, SMOL_VLM, ROBERTA, XLM_R])
def test_real_models(repo):
    precision = "q8_0" if repo == SMOL_VLM else "f16" if repo == MULTILINGUAL else "f32"
    found = about_hyperparameters(endmark.check(converted(repo, precision), source=real_models.snapshot(repo)))
    assert [each.check for each in found] == ["source-unproved"] * (repo in real_models.VOCABULARY_ONLY)


def vector(server):
    found = server.post("/v1/embeddings", json={"input": "the birds fly south"}).json()["data"][0]["embedding"]
    return list(found / np.linalg.norm(found))


def in_llama_cpp(file):
    with llama_server(file, "--embeddings", "--pooling", "mean", "-c", CONTEXT) as server:
        return vector(server)


@pytest.mark.parametrize(("rule", "changes"), [("rope-base", BASE), ("sliding-window", {WINDOW: 4})])
def test_embedding_gemma(tmp_path, rule, changes):
    model, source = tiny(EMBEDDER)
    assert about_hyperparameters(endmark.check(model, source=source)) == []
    right, broken = pytest.approx(in_llama_cpp(model), abs=1e-4), spoiled(model, tmp_path / "broken.gguf", changes)
    assert (about_hyperparameters(endmark.check(broken, source=source)), in_llama_cpp(broken) == right) == (
        [rule],
        False,
    )
    assert in_llama_cpp(endmark.fix(broken, source=source, output=tmp_path / "fixed.gguf").output) == right


def test_bert(tmp_path):
    model, source = tiny_cased_bert()
    assert about_hyperparameters(endmark.check(model, source=source)) == []
    right = pytest.approx(in_llama_cpp(model), abs=1e-3)
    broken = spoiled(model, tmp_path / "broken.gguf", {"attention.layer_norm_epsilon": 1.0})
    assert (about_hyperparameters(endmark.check(broken, source=source)), in_llama_cpp(broken) == right) == (
        ["norm-epsilon"],
        False,
    )
    with serving(broken, "--source", source) as server:
        assert vector(server) == right
    broken = spoiled(broken, tmp_path / "unloadable.gguf", {"context_length": 128})
    with pytest.raises(AssertionError, match="exited"):
        in_llama_cpp(broken)
    assert about_hyperparameters(endmark.check(broken, source=source)) == ["context", "norm-epsilon"]
    assert in_llama_cpp(endmark.fix(broken, source=source, output=tmp_path / "fixed.gguf").output) == right


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_serve_overrides_them_without_a_copy(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "cache"))
    model, source = tiny("qwen2 yarn")
    broken = spoiled(model, tmp_path / "broken.gguf", BASE | EPSILON | UNSCALED | {"context_length": 64})
    with serving(broken, "--source", source, engine=engine) as server:
        assert error_of(server, in_transformers(source)) < 0.02
    assert not list(tmp_path.glob("cache/**/*.gguf"))
