"""`endmark serve` beside sentence-transformers, taking turns on new texts.

With the argument `profile`, it shows where the time goes. That needs Linux and `perf`.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
from measure import in_turns, ratio
from sentence_transformers import SentenceTransformer

from support.engines import endmark_server
from support.real_models import MINILM, converted, snapshot
from support.texts import cosines, embed

MODEL = converted(MINILM, "f16")
# Texts in a request, the least and most words in each, and the seconds to spend.
WORK = {"32 sentences": (32, 10, 20, 100), "32 paragraphs": (32, 90, 130, 300), "One paragraph": (1, 90, 130, 40)}
PARTS = {
    "Products of matrices": "tinyBLAS|mul_mat",
    "Attention": "flash_attn|soft_max|expf|vec_dot",
    "Other layers": "ggml_(compute_forward|cpu|vec)",
    "Threads that wait for each other": "libgomp",
}


def new_texts(words, seed, count, least, most):
    """Words in a random order, so that no text comes twice. Each word is one token."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(least, most))) + "." for _ in range(count)]


def shared_out(servers, texts):
    with ThreadPoolExecutor() as pool:
        shares = [texts[number :: len(servers)] for number in range(len(servers))]
        list(pool.map(embed, servers, filter(None, shares)))


def rates(encode, words, sizes):
    """A measure that gives the requests per second of one more round. Each side gets the same texts in it."""
    rounds = iter(range(sys.maxsize))

    def measure():
        texts = new_texts(words, next(rounds), *sizes)
        time.sleep(0.25)  # OpenMP's threads spin for 0.2 s after their work, and would slow the next side.
        start = time.perf_counter()
        encode(texts)
        return 1 / (time.perf_counter() - start)

    return measure


def compare(reference, words):
    with ExitStack() as stack:

        def start(*flags, engine="embedded"):
            server = stack.enter_context(endmark_server(MODEL, *flags, engine=engine, stderr=subprocess.DEVNULL))
            texts = new_texts(words, -1, 16, 10, 130)
            assert cosines(embed(server, texts), reference.encode(texts)).min() > 0.9999
            return server

        sides = {
            "The embedded engine": partial(embed, start()),
            "Two servers of one thread, half the texts each": partial(shared_out, [start("-t", 1), start("-t", 1)]),
            "llama-server b9222 with MKL": partial(embed, start(engine="b9222")),
            "The same, `--parallel 4`": partial(embed, start("--parallel", 4, engine="b9222")),
        }
        results = [
            in_turns(seconds, *(rates(encode, words, sizes) for encode in (reference.encode, *sides.values())))
            for *sizes, seconds in WORK.values()
        ]
    print("| Engine |", " | ".join(WORK), "|\n|---|---|---|---|")
    for number, side in enumerate(sides, start=1):
        print(f"| {side} |", " | ".join(ratio(each, number) for each in results), "|")


def shares_of_cpu(server, texts):
    (engine,) = psutil.Process(server.process.pid).children()
    embed(server, texts)
    with tempfile.TemporaryDirectory() as scratch:
        samples, processes = Path(scratch, "samples"), f"{server.process.pid},{engine.pid}"
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-o", samples, "-p", processes, "sleep", "10"]
        with subprocess.Popen(record) as recording:
            while recording.poll() is None:
                embed(server, texts)
        report = subprocess.check_output(["perf", "report", "-i", samples, "-qn", "--sort", "dso,sym"], text=True)
    counts = Counter()
    for line in filter(str.strip, report.splitlines()):
        part = next((part for part, symbols in PARTS.items() if re.search(symbols, line)), "All else")
        counts[part] += int(line.split()[1])
    return {part: count / counts.total() for part, count in counts.items()}


def profile(words):
    with endmark_server(MODEL, stderr=subprocess.DEVNULL) as server:
        shares = {name: shares_of_cpu(server, new_texts(words, 0, *sizes)) for name, (*sizes, _) in WORK.items()}
    print("| Part |", " | ".join(shares), "|\n|---|---|---|---|")
    for part in *PARTS, "All else":
        print(f"| {part} |", " | ".join(f"{each[part]:.0%}" for each in shares.values()), "|")


if __name__ == "__main__":
    source = SentenceTransformer(str(snapshot(MINILM)), device="cpu")
    common_words = [word for word in source.tokenizer.convert_ids_to_tokens(range(2000, 6000)) if word.isalpha()]
    if sys.argv[1:] == ["profile"]:
        profile(common_words)
    else:
        compare(source, common_words)
