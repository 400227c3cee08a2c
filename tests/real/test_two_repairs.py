"""A real model with each defining fault, repaired by `endmark fix`, in real llama-server."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from support.command import run
from support.engines import llama_server
from support.real_models import last_token_smol, last_token_source, never_stopping_smol

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


def answer(model):
    with llama_server(model) as server:
        return server.post("/v1/chat/completions", json=QUESTION | {"max_tokens": 24}).json()["choices"][0]


def test_a_model_that_never_stops(tmp_path):
    broken, fixed = never_stopping_smol(), tmp_path / "fixed.gguf"
    assert answer(broken)["finish_reason"] == "length"
    assert run("check", broken).returncode == 1
    assert run("fix", broken, "-o", fixed).returncode == 0
    repaired = answer(fixed)
    assert (repaired["finish_reason"], repaired["message"]["content"]) == ("stop", "The capital of France is Paris.")


def test_an_embedder_with_wrong_vectors(tmp_path):
    broken, fixed, source = last_token_smol(), tmp_path / "fixed.gguf", last_token_source(tmp_path / "source")
    text = "The quick brown fox jumps over the lazy dog"
    ids = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        right = AutoModel.from_pretrained(source, dtype=torch.float32)(ids).last_hidden_state[0, -1].numpy()

    def cosine(model):
        with llama_server(model, "--embeddings") as server:
            vector = server.post("/v1/embeddings", json={"input": text}).json()["data"][0]["embedding"]
        return np.dot(vector, right) / np.linalg.norm(right)

    assert run("check", broken, "--source", source).returncode == 1
    assert run("fix", broken, "--source", source, "-o", fixed).returncode == 0
    before, after = cosine(broken), cosine(fixed)
    print(f"cosine before {before:.4f}, after {after:.6f}")
    assert (before < 0.9, after >= 0.9999) == (True, True)
