"""The proof of a source, on real weights and with llama.cpp's own quantizer."""

import subprocess

import pytest
from safetensors.torch import load_file, save_file

import endmark
from support.command import assert_refused, run
from support.engines import llama_cpp
from support.real_models import E5, MINILM, MS_MARCO, SMOL, SMOL_BASE, converted, lora_merge, quantized, snapshot
from support.tiny_models import variant
from support.warm import refused, serving
from support.weights import random_weights, verdict, with_lora, write_folder, write_gguf

RERANK = {"query": "Where is Paris?", "documents": ["Paris is in France."]}


def test_a_base_and_a_lora_merge_are_relatives(tmp_path):
    merged = lora_merge(SMOL, tmp_path / "merged", share=0.01)
    for model in converted(SMOL), converted(SMOL, "q8_0"), quantized(SMOL, "Q4_K_M"):
        assert [verdict(model, source) for source in (SMOL, SMOL_BASE, merged)] == ["own", "relative", "relative"]


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS"]
)
def test_each_quantizer_keeps_the_order(tmp_path, kind):
    weights = random_weights()
    exact = write_gguf(tmp_path / "f32.gguf", weights, keys={"feed_forward_length": 256})
    (tmp_path / "out").mkdir()
    command = [llama_cpp() / "bin" / "llama-quantize", exact, model := tmp_path / "out" / "m.gguf", kind]
    subprocess.run(command, check=True, capture_output=True)
    sources = write_folder(tmp_path / "own", weights), write_folder(tmp_path / "merged", with_lora(weights))
    assert [verdict(model, source) for source in sources] == ["own", "relative"]


def test_a_model_of_other_sizes():
    assert_refused(run("check", converted(E5), "--source", MINILM), "its num_hidden_layers is 6")


def test_a_relatives_head_is_used_only_by_force(tmp_path):
    with serving(converted(MINILM), "--source", MS_MARCO) as server:
        assert (server.post("/v1/rerank", json=RERANK).status_code >= 400, "is a relative" in server.log()) == (
            True,
            True,
        )
    other_head = variant(snapshot(MS_MARCO), tmp_path / "other-head")
    weights = load_file(file := other_head / "model.safetensors")
    file.unlink()
    save_file(weights | {"classifier.weight": -weights["classifier.weight"]}, file)
    result = refused(converted(MS_MARCO), "--source", other_head)
    assert (result.returncode, "pass --force" in result.stderr) == (2, True)
    with serving(converted(MS_MARCO), "--source", other_head, "--force") as server:
        assert server.post("/v1/rerank", json=RERANK).json()["results"][0]["relevance_score"] < -5


def test_auto_finds_the_source_in_the_cache():
    snapshot(SMOL_BASE), snapshot(SMOL)
    findings = endmark.check(quantized(SMOL, "Q4_K_M"), source="auto").findings
    assert f"the source is {SMOL}, from the hub's cache on this machine" in [each.summary for each in findings]
