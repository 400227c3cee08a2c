"""`endmark serve` in ONNX Runtime, against transformers and llama.cpp. Other files hold both backends to one result."""

import asyncio

import numpy as np
import pytest
from sentence_transformers import CrossEncoder

from endmark.backends.gguf_tokenizer import gguf_tokenizer, token_bytes
from endmark.backends.settings import EngineOptions
from endmark.checks.resolve import resolve
from endmark.contract.pre_tokenization import TEXTS as HARD_TEXTS
from endmark.locate.loader import load_one
from endmark.proof.verify import verify
from support.command import assert_refused
from support.engines import llama_server
from support.real_models import MINILM, MULTILINGUAL, ROBERTA, XLM_R, converted, quantized, rewrite
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank
from support.tiny_models import tiny_decoder, tiny_modernbert, tiny_roberta
from support.tokenizing import tokenize_files
from support.warm import refused, serving


@pytest.mark.parametrize("repo", [ROBERTA, XLM_R])
def test_a_roberta_reranker_with_and_without_its_source(repo):
    file, source = tiny_roberta(repo)
    documents = [*PASSAGES[:5], TEXTS["Hindi"], TEXTS["400 tokens"]]
    reference = CrossEncoder(str(source), device="cpu", activation_fn=lambda logits: logits)
    right = reference.predict([(QUERIES[0], text) for text in documents])
    for evidence in ["--source", source], []:
        with serving(file, *evidence, engine="default") as server:
            scores = rerank(server, QUERIES[0], documents, raw_scores=True)
            assert "with ONNX Runtime" in server.log()
        assert np.abs(scores - right).max() < 1e-4 < np.ptp(right) / 100


@pytest.mark.parametrize("repo", [ROBERTA, XLM_R, MULTILINGUAL])
def test_a_ggufs_own_tokenizer_gives_llama_cpps_ids_and_text(repo):
    file = converted(repo, "f16" if repo == MULTILINGUAL else "f32")
    texts = [*HARD_TEXTS, *TEXTS.values(), "a</s> b<s>", "＜/s＞", "\U000e0041\U000e0042 x", " a ", "\t"]
    resolved, [theirs] = resolve(load_one(file, None, None, None).loaded), tokenize_files([file], texts)
    assert gguf_tokenizer(resolved, parse_special=True).encode(texts) == [each.ids for each in theirs]
    for each in theirs:
        ordinary = [pair for pair in zip(*each, strict=True) if not resolved.vocabulary.is_control(pair[0])]
        assert token_bytes(resolved, [token for token, _ in ordinary]) == [printed for _, printed in ordinary]


@pytest.mark.parametrize("kind", ["BF16", "Q4_K_M", "IQ4_XS", "Q2_K"])
def test_any_quantization_gives_llama_cpps_vectors(kind):
    file = quantized(MINILM, kind)
    with serving(file, engine="default") as server, llama_server(file, "--embeddings", "-t", 1) as engine:
        assert cosines(embed(server, PASSAGES[:4]), embed(engine, PASSAGES[:4])).min() > 0.999
        assert "with ONNX Runtime" in server.log()
        ours, theirs = (each.get("/v1/models").json()["data"][0]["meta"] for each in (server, engine))
        assert ours.items() <= theirs.items()


def test_a_header_is_repaired_without_a_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "cache"))
    spoiled = {"bert.attention.layer_norm_epsilon": lambda _: 0.5, "tokenizer.ggml.token_type": None}
    file = rewrite(converted(MINILM, "f16"), tmp_path / "m.gguf", spoiled)
    with serving(file, "--source", MINILM, engine="default") as server, serving(converted(MINILM, "f16")) as healthy:
        assert cosines(embed(server, PASSAGES[:4]), embed(healthy, PASSAGES[:4])).min() > 0.9999
        assert "layer_norm_epsilon" in server.log() and "with ONNX Runtime" in server.log()
    assert not (tmp_path / "cache").exists()


def test_the_log_says_why_llama_cpp_runs():
    modernbert, source = tiny_modernbert()
    for arguments, cause in [
        ([converted(MINILM), "--", "--no-warmup"], "a flag after --"),
        ([modernbert, "--source", source], "its architecture is modern-bert"),
    ]:
        with serving(*arguments, engine="default") as server:
            assert f"llama.cpp runs this model, because {cause}" in server.log() and "with llama.cpp" in server.log()
    assert_refused(refused(tiny_decoder()[0], "--backend", "onnxruntime", engine="default"), "it generates text")


def test_a_causal_bert_runs_in_llama_cpp(tmp_path):
    file = rewrite(converted(MINILM), tmp_path / "m.gguf", {"bert.attention.causal": lambda _: True})
    with serving(file, "--truncate", engine="default") as server, llama_server(file, "--embeddings", "-t", 1) as engine:
        assert cosines(embed(server, PASSAGES[:1]), embed(engine, PASSAGES[:1])).min() > 0.999
        assert "because it uses causal attention" in server.log() and len(embed(server, TEXTS["1,000 tokens"])) == 1


def test_verify_judges_a_file_in_llama_cpp_alone(monkeypatch):
    """In this process, because a command in another would not see the patch."""
    monkeypatch.setattr("endmark.serve.starting._in_onnx_runtime", None)
    model = load_one(converted(MINILM, "f16"), None, None, None)
    found = {outcome.name: outcome for outcome in asyncio.run(verify(model, EngineOptions()))}
    assert ("llama.cpp" in found["loads"].detail, found["vectors"].status) == (True, "pass")


def test_llama_servers_other_routes_say_that_they_are_missing():
    with serving(converted(MINILM, "f16"), engine="default") as server:
        assert "--backend" in server.get("/metrics").json()["error"]["message"]
        assert [server.get(path).status_code for path in ("/slots", "/", "/health")] == [501, 404, 200]
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        for path in "/tokenize", "/v1/chat/completions", "/v1/messages", "/apply-template":
            assert server.post(path, json=chat).status_code == 400
