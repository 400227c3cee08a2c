"""The real clients against `endmark serve`. They take minutes to install, and get an environment of their own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.engines import CACHE
from support.real_models import MINILM, MS_MARCO, converted, snapshot
from support.texts import PASSAGES, QUERIES, embed, rerank
from support.warm import serving

PACKAGES = (
    *("openai", "cohere", "litellm", "langchain-openai", "langchain-cohere"),
    *(f"llama-index-embeddings-{name}" for name in ("openai", "openai-like", "text-embeddings-inference")),
    *(f"llama-index-postprocessor-{name}-rerank" for name in ("cohere", "tei")),
)


def clients_python():
    folder = CACHE / "retrieval-clients"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "-q", *PACKAGES], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def test_clients_on_their_default_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path))
    command, query, documents = (
        [clients_python(), "-I", Path(__file__).with_name("retrieval_clients.py")],
        QUERIES[1],
        PASSAGES[:4],
    )
    with (
        serving(converted(MINILM, "f16"), "--source", snapshot(MINILM), engine="default") as embedder,
        serving(converted(MS_MARCO, "f16"), "--source", snapshot(MS_MARCO), engine="default") as reranker,
    ):
        result = subprocess.run(
            [*command, embedder.url, reranker.url, query, *documents], capture_output=True, text=True
        )
        vectors, logits = embed(embedder, documents), rerank(reranker, query, documents)
    assert result.returncode == 0, result.stderr[-3000:]
    got = json.loads(result.stdout.splitlines()[-1])
    assert "check_embedding_ctx_length=False" in got["refusal"]
    for client, theirs in got["vectors"].items():
        assert np.allclose(theirs, vectors, atol=1e-3), client
    for client, ranking in got["rankings"].items():
        indexes, scores = zip(*ranking, strict=True)
        # The others use TEI's shape or Cohere's /v2/rerank.
        right = logits if client in ("cohere, v1", "litellm, vLLM") else 1 / (1 + np.exp(-logits))
        assert list(indexes) == list(np.argsort(-logits)[: len(indexes)]), client
        assert np.allclose(scores, right[list(indexes)], atol=0.01), client
