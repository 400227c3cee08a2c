"""`endmark serve` over HTTP beside sentence-transformers and fastembed in this process, taking turns on new texts.

The arguments choose among the sections in `SECTIONS`. It needs `pip install fastembed`.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from measure import in_turns, ratio
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from support.engines import endmark_server
from support.real_models import BERT_BASE, MINILM, MS_MARCO, MULTILINGUAL, converted, snapshot
from support.texts import cosines, embed, rerank

ENGINES = {"ONNX Runtime": "default", "llama.cpp": "embedded"}
# The least and the most words in a text.
SENTENCE, PARAGRAPH = (10, 20), (90, 130)
QUERY = "how do bees tell each other where the food is"


@cache
def common_words():
    """Each is one token."""
    tokens = AutoTokenizer.from_pretrained(snapshot(MINILM)).convert_ids_to_tokens(range(2000, 6000))
    return list(filter(str.isalpha, tokens))


def new_texts(seed, count, words):
    """Words in a random order, so that no text comes twice."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(common_words(), k=rng.randint(*words))) + "." for _ in range(count)]


def rates(work, count, words):
    """A measure that gives the speed of one more round. Each side gets the same texts in it."""
    rounds = iter(range(sys.maxsize))

    def measure():
        texts = new_texts(next(rounds), count, words)
        time.sleep(0.25)  # OpenMP's threads spin for 0.2 s after their work, and would slow the next side.
        start = time.perf_counter()
        work(texts)
        return count / (time.perf_counter() - start)

    return measure


def race(what, sides, count, words, seconds):
    """Prints each side's speed as a share of the first's, and its worst difference from the first's results."""
    texts = new_texts(-1, count, words)
    right, *others = (np.asarray(work(texts)) for work in sides.values())
    results = in_turns(seconds, *(rates(work, count, words) for work in sides.values()))
    for number, (side, theirs) in enumerate(zip(list(sides)[1:], others, strict=True), start=1):
        agreement = (
            f"error {np.abs(theirs - right).max():.5f}"
            if right.ndim == 1
            else f"cosine {cosines(theirs, right).min():.6f}"
        )
        speed = statistics.median(each[number] for each in results)
        print(f"| {what} | {side} | {ratio(results, number)} | {speed:.1f} a second | {agreement} |", flush=True)


def serve(repo, engine):
    evidence = ["--set", "pooling=mean"] if repo == BERT_BASE else ["--source", snapshot(repo)]
    return endmark_server(converted(repo, "f16"), *evidence, engine=engine, stderr=subprocess.DEVNULL)


def servers(stack, repo, call):
    return {name: partial(call, stack.enter_context(serve(repo, engine))) for name, engine in ENGINES.items()}


def fastembed():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    repo = "Xenova/all-MiniLM-L6-v2"
    for name in "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json":
        folder = Path(hf_hub_download(repo, name)).parent
    TextEmbedding.add_custom_model(repo, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=repo), dim=384)
    model = TextEmbedding(repo, specific_model_path=str(folder))
    return lambda texts: list(model.embed(texts))


def one_by_one(work, clients, texts):
    with ThreadPoolExecutor(clients) as pool:
        return [vector for (vector,) in pool.map(lambda text: work([text]), texts)]


def minilm(stack):
    reference = SentenceTransformer(str(snapshot(MINILM)), device="cpu")
    over_http = servers(stack, MINILM, embed)
    sides = {"reference": reference.encode, **over_http, "fastembed": fastembed()}
    race("32 sentences", sides, 32, SENTENCE, 90)
    race("32 paragraphs", sides, 32, PARAGRAPH, 150)
    alone = {name: partial(one_by_one, work, 1) for name, work in sides.items()}
    together = {f"{name}, 16 clients": partial(one_by_one, work, 16) for name, work in over_http.items()}
    race("One sentence", alone | together, 96, SENTENCE, 120)


def reranker(stack):
    reference = CrossEncoder(str(snapshot(MS_MARCO)), device="cpu")
    sides = {"reference": lambda texts: reference.predict([(QUERY, text) for text in texts])}
    sides |= servers(stack, MS_MARCO, lambda server, texts: rerank(server, QUERY, texts))
    race("32 documents", sides, 32, PARAGRAPH, 100)


def bert_base(stack):
    reference = SentenceTransformer(str(snapshot(BERT_BASE)), device="cpu")
    race(
        "32 paragraphs, BERT-base",
        {"reference": reference.encode, **servers(stack, BERT_BASE, embed)},
        32,
        PARAGRAPH,
        300,
    )


def peak_megabytes(process):
    """Each process's own peak, added up. It counts the pages of the file that were read, and needs Linux."""
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(recursive=True)))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1000


def start_and_memory(_):
    def cost(repo, engine):
        start = time.perf_counter()
        with serve(repo, engine) as server:
            seconds = time.perf_counter() - start
            embed(server, new_texts(0, 32, PARAGRAPH))
            return seconds, peak_megabytes(psutil.Process(server.process.pid))

    for repo in MINILM, MULTILINGUAL, BERT_BASE:
        converted(repo, "f16")
        runs = [{name: cost(repo, engine) for name, engine in ENGINES.items()} for _ in range(5)]
        for name in ENGINES:
            seconds, megabytes = np.median([each[name] for each in runs], axis=0)
            print(f"| {repo} | {name} | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


SECTIONS = {"minilm": minilm, "reranker": reranker, "bert-base": bert_base, "start": start_and_memory}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        with ExitStack() as servers_of_the_section:
            SECTIONS[section](servers_of_the_section)
