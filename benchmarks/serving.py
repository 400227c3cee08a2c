"""`endmark serve` beside the very engine that it calls, taking turns. Name routes to measure only those."""

import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from gguf import GGUFValueType
from measure import in_turns, ratio, row

from support.engines import endmark_server, llama_server
from support.real_models import MINILM, SMOL, cached, converted, rewrite
from support.scripted import FIM
from support.texts import PASSAGES

STORY, OPENING = "Tell me a story.", "Once upon a time"
MESSAGES = [{"role": "user", "content": STORY}]
# Each route's body, and what marks an event that carries a token.
DIALECTS = {
    "/v1/chat/completions": ({"messages": MESSAGES}, r'"content":"[^"]'),
    "/v1/responses": ({"input": STORY}, r'"delta":"[^"]'),
    "/v1/messages": ({"messages": MESSAGES}, r'"text_delta"'),
    "/v1/completions": ({"prompt": OPENING, "ignore_eos": True}, r'"text":"[^"]'),
    "/completion": ({"prompt": OPENING, "ignore_eos": True}, r'"content":"[^"]'),
    "/infill": ({"input_prefix": "", "input_suffix": OPENING, "ignore_eos": True}, r'"content":"[^"]'),
}
# An id that the model will not choose puts a chat on the token-id path, on which the other routes always are.
BY_IDS = {"stop_token_ids": [16]}
TOKENS = 32
SECONDS_A_MEASURE = 60


def streamed(server, path, **fields):
    """Seconds to the first token, and tokens per second after it."""
    (body, token), start = DIALECTS[path], time.perf_counter()
    body = body | {"max_tokens": TOKENS, "temperature": 0, "stream": True} | fields
    # llama-server drops the connection after a stream, without saying so.
    with server.stream("POST", path, json=body, headers={"Connection": "close"}) as reply:
        times = [time.perf_counter() for line in reply.raise_for_status().iter_lines() if re.search(token, line)]
    assert len(times) > TOKENS // 2, f"{path} gave only {len(times)} tokens"
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0])


def generating(engine, server, reasoning_server, path):
    ways = {"pass through": partial(streamed, server, path)} if path in list(DIALECTS)[:3] else {}
    ways["by ids"] = partial(streamed, server, path, **BY_IDS if ways else {})
    if path == "/v1/chat/completions":
        ways["stop strings on the answer"] = partial(streamed, reasoning_server, path, stop=["never said"])
    measures = [partial(streamed, engine, path), *ways.values()]
    measures[0]()  # Puts the prompt into the engine's cache.
    results = in_turns(SECONDS_A_MEASURE * len(measures), *measures)
    speeds = [{number: speed for number, (_, speed) in each.items()} for each in results]
    for number, way in enumerate(ways, start=1):
        delay = statistics.median(each[number][0] - each[0][0] for each in results)
        row(f"Streamed tokens per second, `{path}`, {way}", ratio(speeds, number), "0.97")
        row("Added time to its first token", f"{delay * 1000:.1f} ms", "10 ms")


def embedding(engine, server):
    def rate(target, inputs):
        start = time.perf_counter()
        target.post("/v1/embeddings", json={"input": inputs}).raise_for_status()
        return 1 / (time.perf_counter() - start)

    for what, inputs in ("32 sentences", PASSAGES[:4] * 8), ("one paragraph", " ".join(PASSAGES[:4] * 2)):
        rates = in_turns(15, *(partial(rate, target, inputs) for target in (engine, server)))
        row(f"Embedding throughput, {what} a request", ratio(rates, 1), "0.9")


def memory(server):
    def burst(count):
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda _: server.post("/v1/embeddings", json={"input": "a"}), range(count))
            assert all(reply.status_code == 200 for reply in replies)
        return psutil.Process(server.process.pid).memory_info().rss / 1e6

    row("Memory before and after 5,000 requests", f"{burst(500):.1f} and {burst(5000):.1f} MB", "flat")


if __name__ == "__main__":
    print("| Measure | Result | Bound |\n|---|---|---|")
    # SmolLM2 has no tokens for filling in the middle, and any will do for timing.
    keys = {key: (token, GGUFValueType.UINT32) for key, token in FIM.items()}
    model = cached("smol-infill", lambda target: rewrite(converted(SMOL), target, add=keys))
    thinks = {"tokenizer.chat_template": lambda template: template + "{# </think> #}"}
    reasoning_model = cached("smol-reasoning", lambda target: rewrite(converted(SMOL, "q8_0"), target, thinks))
    with (
        llama_server(model, "-np", 1) as engine,
        endmark_server(model, "--upstream", engine.url) as server,
        endmark_server(reasoning_model, "--upstream", engine.url) as reasoning_server,
    ):
        for path in sys.argv[1:] or DIALECTS:
            generating(engine, server, reasoning_server, path)
    if sys.argv[1:]:
        sys.exit()
    with (
        llama_server(converted(MINILM), "--embeddings") as engine,
        endmark_server(converted(MINILM), "--upstream", engine.url) as server,
    ):
        embedding(engine, server)
        memory(server)
