"""Plain llama-server b9222, `endmark serve --source` on that build, and sentence-transformers, on the same inputs."""

import statistics
import time

import numpy as np
from measure import in_turns
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.engines import endmark_server, llama_server
from support.real_models import E5, MINILM, MS_MARCO, MULTILINGUAL, converted, snapshot
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank

# Plain llama-server refuses the longest text, so it is left out for all three.
INPUTS = [text for name, text in TEXTS.items() if name != "1,000 tokens"]
SIZES = ("-c", 2048, "-np", 4, "-b", 512, "-ub", 512)


def rate(work):
    start = time.perf_counter()
    work()
    return 1 / (time.perf_counter() - start)


def compare(repo, precision):
    model, is_reranker = converted(repo, precision), repo == MS_MARCO
    reference = (CrossEncoder if is_reranker else SentenceTransformer)(str(snapshot(repo)), device="cpu")
    with (
        llama_server(model, *SIZES, "--reranking" if is_reranker else "--embeddings") as plain,
        endmark_server(model, "--source", repo, "--truncate", engine="b9222") as ours,
    ):
        if is_reranker:
            pairs = [(query, passage) for query in QUERIES for passage in PASSAGES[:5]]
            right = reference.predict(pairs)
            scores = [np.concatenate([rerank(s, query, PASSAGES[:5]) for query in QUERIES]) for s in (plain, ours)]
            agreement = [f"error {np.abs(each - right).max():.3f}" for each in scores]
            work = [lambda s=s: rerank(s, QUERIES[0], PASSAGES[:4] * 3) for s in (plain, ours)]
            work.append(lambda: reference.predict([(QUERIES[0], passage) for passage in PASSAGES[:4] * 3]))
        else:
            right = reference.encode(INPUTS)
            agreement = [f"cosine {cosines(embed(s, INPUTS), right).min():.4f}" for s in (plain, ours)]
            work = [lambda s=s: embed(s, PASSAGES[:4] * 3) for s in (plain, ours)]
            work.append(lambda: reference.encode(PASSAGES[:4] * 3))
        rates = in_turns(15, *(lambda w=w: rate(w) for w in work))
    ratios = [f"{statistics.median(each[number] / each[0] for each in rates):.2f}" for number in (1, 2)]
    print("|", " | ".join([f"{repo.partition('/')[2]}, {precision}", *agreement, *ratios]), "|", flush=True)


if __name__ == "__main__":
    print("| Model | Plain: worst | endmark: worst | endmark: throughput | Source: throughput |\n|---|---|---|---|---|")
    for repo in MINILM, E5, MULTILINGUAL, MS_MARCO:
        compare(repo, "f16")
    for repo in MINILM, MS_MARCO:
        compare(repo, "q8_0")
