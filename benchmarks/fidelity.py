"""Plain llama-server b9222 and `endmark serve --source`, against sentence-transformers on the same inputs."""

import measure  # noqa: F401 (it makes `support` importable)
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.engines import endmark_server, llama_server
from support.real_models import E5, MINILM, MS_MARCO, MULTILINGUAL, converted, snapshot
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank

# Plain llama-server refuses the longest text, so it is left out for all three.
INPUTS = [text for name, text in TEXTS.items() if name != "1,000 tokens"]
SIZES = ("-c", 2048, "-np", 4, "-b", 512, "-ub", 512)


def compare(repo, precision):
    model, is_reranker = converted(repo, precision), repo == MS_MARCO
    reference = (CrossEncoder if is_reranker else SentenceTransformer)(str(snapshot(repo)), device="cpu")
    with (
        llama_server(model, *SIZES, "--reranking" if is_reranker else "--embeddings") as plain,
        endmark_server(model, "--source", repo, engine="default") as onnx_runtime,
        endmark_server(model, "--source", repo, engine="b9222") as llama_cpp,
    ):
        servers = plain, onnx_runtime, llama_cpp
        if is_reranker:
            right = reference.predict([(query, passage) for query in QUERIES for passage in PASSAGES[:5]])
            scores = [np.concatenate([rerank(each, query, PASSAGES[:5]) for query in QUERIES]) for each in servers]
            agreement = [f"error {np.abs(each - right).max():.3f}" for each in scores]
        else:
            right = reference.encode(INPUTS)
            agreement = [f"cosine {cosines(embed(each, INPUTS), right).min():.4f}" for each in servers]
    print("|", " | ".join([f"{repo.partition('/')[2]}, {precision}", *agreement]), "|", flush=True)


if __name__ == "__main__":
    print("| Model | Plain llama-server | endmark, ONNX Runtime | endmark, llama.cpp |\n|---|---|---|---|")
    for repo in MINILM, E5, MULTILINGUAL, MS_MARCO:
        compare(repo, "f16")
    for repo in MINILM, MS_MARCO:
        compare(repo, "q8_0")
