"""`endmark serve` beside the very engine that it calls, taking turns."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from measure import row

from support.engines import endmark_server, llama_server
from support.real_models import MINILM, SMOL, converted
from support.texts import PASSAGES

CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "temperature": 0, "stream": True}
TOKENS = 16


def streamed(server, tokens, **fields):
    """Seconds to the first token, and tokens per second after it."""
    start = time.perf_counter()
    body = CHAT | {"max_tokens": tokens} | fields
    # llama-server drops the connection after a stream, without saying so.
    with server.stream("POST", "/v1/chat/completions", json=body, headers={"Connection": "close"}) as reply:
        times = [time.perf_counter() for line in reply.iter_lines() if '"content":"' in line]
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0] or 1)


def in_turns(rounds, *measures):
    """The results of each round. The order turns, so that no measure always comes first."""
    results = []
    for first in range(rounds):
        order = [(first + step) % len(measures) for step in range(len(measures))]
        results.append({number: measures[number]() for number in order})
    return results


def ratio(results, number):
    """The median ratio to the first measure in the same round, with its 95% interval by order statistics."""
    ratios = sorted(each[number] / each[0] for each in results)
    low = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return f"{statistics.median(ratios):.3f} ({ratios[low]:.3f} to {ratios[-1 - low]:.3f})"


def generating(engine, server):
    # An id that the model will not choose puts the request on the path by ids.
    ways = (engine, {}), (server, {}), (server, {"stop_token_ids": [16]})
    speeds = in_turns(120, *(lambda s=s, f=f: streamed(s, TOKENS, **f)[1] for s, f in ways))
    delays = in_turns(21, *(lambda s=s, f=f: streamed(s, 2, **f)[0] for s, f in ways))
    for number, path in enumerate(("pass through", "by ids"), start=1):
        delay = statistics.median(each[number] - each[0] for each in delays)
        row(f"Streamed tokens per second, {path}", ratio(speeds, number), "0.97")
        row(f"Added time to the first token, {path}", f"{delay * 1000:.1f} ms", "10 ms")


def embedding(engine, server):
    def rate(target, inputs):
        start = time.perf_counter()
        target.post("/v1/embeddings", json={"input": inputs}).raise_for_status()
        return 1 / (time.perf_counter() - start)

    for what, inputs, rounds in (
        ("32 sentences", PASSAGES[:4] * 8, 41),
        ("one paragraph", " ".join(PASSAGES[:4] * 2), 201),
    ):
        rates = in_turns(rounds, *(lambda t=target, i=inputs: rate(t, i) for target in (engine, server)))
        row(f"Embedding throughput, {what} a request", ratio(rates, 1), "0.9")


def memory(server):
    def burst(count):
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda _: server.post("/v1/embeddings", json={"input": "a"}), range(count))
            assert all(reply.status_code == 200 for reply in replies)
        return psutil.Process(server.process.pid).memory_info().rss / 1e6

    row("Memory before and after 10,000 requests", f"{burst(500):.1f} and {burst(10_000):.1f} MB", "flat")


if __name__ == "__main__":
    print("| Measure | Result | Bound |\n|---|---|---|")
    with (
        llama_server(converted(SMOL), "-np", 1) as engine,
        endmark_server(converted(SMOL), "--upstream", engine.url) as server,
    ):
        generating(engine, server)
    with (
        llama_server(converted(MINILM), "--embeddings") as engine,
        endmark_server(converted(MINILM), "--upstream", engine.url) as server,
    ):
        embedding(engine, server)
        memory(server)
