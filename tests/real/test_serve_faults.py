"""`endmark serve` under load and faults."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from support.command import assert_refused, run
from support.engines import endmark_server, engine_choice, free_port, llama_server
from support.real_models import E5, MINILM, MS_MARCO, converted, rewrite, snapshot
from support.scripted import FIM, scripted

LONG = {"prompt": "Once", "max_tokens": 30_000, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]


def reciting(*arguments, **options):
    return endmark_server(scripted(), "-c", 32768, "-t", 1, *arguments, **options)


@pytest.fixture(scope="module")
def one_slot():
    """With a cap on the memory of the server and of its engine, should a guard give way."""
    with reciting("-np", 1) as server:
        ours = psutil.Process(server.process.pid)
        server.processes = [ours, *ours.children(recursive=True)]
        for process in server.processes:
            cap = process.memory_info().vms + (1 << 30)
            process.rlimit(psutil.RLIMIT_AS, (cap, cap))
        yield server


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_key_and_the_limits():
    with reciting("--queue", 1, env={"ENDMARK_API_KEY": "key"}) as server:
        for path in "/props", "/v1/models", "/openapi.json", "/slots", "/metrics", "/health/../props":
            assert server.get(path, headers={"Authorization": "Bearer other"}).status_code == 401
        assert {server.get(path).status_code for path in ("/", "/sw.js", "/health", "/v1/health")} == {200}
        engine = psutil.Process(server.process.pid).children()[0]
        (address,) = {c.laddr for c in engine.net_connections() if c.status == "LISTEN"}
        direct = httpx.post(f"http://127.0.0.1:{address.port}/completion", json={"prompt": "a"}, trust_env=False)
        assert (address.ip, direct.status_code) == ("127.0.0.1", 401)
        server.headers["Authorization"] = "Bearer key"
        assert server.post("/tokenize", content=bytes(33 << 20)).status_code == 413
        assert server.post("/v1/completions", json={"prompt": ["a"] * 200}).status_code == 413
        with server.stream("POST", "/v1/completions", json=LONG | {"stream": True}):
            assert server.get("/props").status_code == 429


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_cancels_the_generation(stream):
    model = scripted()
    with (
        llama_server(model, "-c", 32768, "-t", 1, "--slots") as engine,
        endmark_server(model, "--upstream", engine.url) as server,
    ):

        def busy():
            return [slot for slot in engine.get("/slots").json() if slot["is_processing"]]

        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 30_000,
            "ignore_eos": True,
            "stream": stream,
        }
        with pytest.raises(httpx.ReadTimeout), server.stream("POST", "/v1/chat/completions", json=body, timeout=2):
            assert busy()
            raise httpx.ReadTimeout("hanging up")
        wait_for(lambda: not busy())
        assert (
            max(slot["next_token"][0]["n_decoded"] for slot in engine.get("/slots").json() if "next_token" in slot)
            < 20_000
        )


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_dead_engine_is_an_error_and_is_restarted_and_none_outlives_us(tmp_path, engine):
    model = Path(shutil.copy(scripted(), tmp_path))
    with endmark_server(model, "-c", 32768, "-t", 1, engine=engine) as server:
        away = model.rename(tmp_path / "away")  # Keeps the engine down until that has been seen.
        ours = psutil.Process(server.process.pid)
        with server.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
            lines = reply.iter_lines()
            next(lines)
            ours.children(recursive=True)[-1].kill()
            last = [line for line in lines if line][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == 502
        assert server.post("/v1/completions", json=LONG).status_code in (502, 503)
        away.rename(model)
        wait_for(lambda: server.get("/health").status_code == 200)
        assert server.post("/v1/completions", json=LONG | {"max_tokens": 1}).status_code == 200
        children = ours.children(recursive=True)
        ours.kill()
        wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/completion", lambda: {"prompt": "a", "repeat_last_n": 150_000_000}, "repeat_last_n"),
        (
            "/v1/messages",
            lambda: {"messages": HI, "dry_multiplier": 1, "dry_penalty_last_n": 1.5e8},
            "dry_penalty_last_n",
        ),
        ("/completion", lambda: {"prompt": "a", "json_schema": {"type": "array", "minItems": 10**8}}, "minItems"),
        ("/completion", lambda: {"prompt": [None] * 200_000}, "prompt"),
        ("/completion", lambda: {"prompt": [5] * 1_000_000}, "exceed_context_size_error"),
        ("/v1/chat/completions", lambda: {"messages": [{"role": "user", "content": "a " * 10_000_000}]}, "n_ctx"),
        ("/completion", lambda: {"prompt": [[]] * 5_000_000}, "limit of 250,000"),
        ("/detokenize", lambda: {"tokens": [5] * 10_000_000}, "limit of 2,200,000"),
        ("/v1/completions", lambda: {"prompt": "a", "stop": list(map(str, range(65)))}, "limit of 64"),
    ],
)
def test_what_would_exhaust_memory_is_refused(one_slot, path, body, named):
    reply = one_slot.post(path, json=body())
    assert (reply.status_code in (400, 413), named in reply.text) == (True, True), reply.text[:300]
    assert one_slot.post("/completion", json={"prompt": "a", "repeat_last_n": 100_000}).json()["stop_type"] == "eos"
    assert all(process.is_running() for process in one_slot.processes)


def test_clients_that_never_read_do_not_keep_the_slot(one_slot):
    body = json.dumps(LONG | {"max_tokens": 300, "stream": True, "n_probs": 1000}).encode()
    with ExitStack() as stack:
        for _ in range(2):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", one_slot.base_url.port), timeout=60))
            idle.sendall(b"POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            assert idle.recv(12) == b"HTTP/1.1 200"
        assert one_slot.post("/completion", json={"prompt": "a"}, timeout=60).json()["stop_type"] == "eos"


def test_a_frozen_engine_is_unhealthy(one_slot):
    engine = one_slot.processes[-1]
    engine.suspend()
    try:
        assert one_slot.get("/health", timeout=30).status_code == 503
    finally:
        engine.resume()
    wait_for(lambda: one_slot.get("/health").status_code == 200)


def test_sigterm_drains():
    with (
        reciting() as server,
        server.stream("POST", "/v1/completions", json=LONG | {"stream": True, "max_tokens": 500}) as reply,
    ):
        server.process.terminate()
        assert reply.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(30) == 0


def test_ctrl_c_ends_the_drain_without_a_traceback(tmp_path):
    with (
        (log := tmp_path / "log").open("w") as file,
        endmark_server(converted(MINILM), "-t", 1, engine="default", stderr=file) as server,
        ThreadPoolExecutor(1) as client,
    ):
        reply = client.submit(server.post, "/v1/embeddings", json={"input": [list(range(1000, 1500))] * 2048})
        wait_for(lambda: psutil.Process(server.process.pid).cpu_percent(0.5) > 20)
        server.process.terminate()
        wait_for(lambda: "Ctrl-C ends them" in log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert reply.result().status_code == 503 and "shutting down" in reply.result().json()["error"]["message"]
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_64_clients_get_their_own_replies(engine):
    with reciting(engine=engine) as server, ThreadPoolExecutor(64) as pool:

        def ask(token):
            body = {"prompt": "Hi", "n_predict": 2, "logit_bias": [[token, 100]], "return_tokens": True}
            reply = server.post("/completion", json=body).json()
            return reply.get("tokens", reply)

        tokens = range(1000, 1128)
        assert list(pool.map(ask, tokens)) == [[token] * 2 for token in tokens]


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_file_that_cannot_load_is_explained(tmp_path, engine):
    twin = {"tokenizer.ggml.tokens": lambda tokens: [*tokens[:-1], tokens[-2]]}
    arguments, env = engine_choice(engine)
    result = run(
        "serve", rewrite(converted(MINILM), tmp_path / "m.gguf", twin), "--port", free_port(), *arguments, env=env
    )
    assert_refused(result, "[vocabulary-unloadable]")


def test_upstreams_that_cannot_serve():
    serve = ("serve", scripted(), "--port", free_port(), "--upstream")
    assert_refused(run(*serve, f"http://127.0.0.1:{free_port()}"), "does not answer")
    with llama_server(converted(E5), "--embeddings") as engine:
        assert_refused(run(*serve, engine.url), "another vocabulary")


@pytest.mark.parametrize("kind", ["chat", "embedding", "reranker"])
def test_no_request_gives_a_server_error(tmp_path, kind):
    model, paths, arguments = {
        "chat": (
            scripted(values=FIM),
            "(v1/.*completions|/completion|tokenize|v1/responses|messages|infill)$",
            ["-c", 16, "-t", 1],
        ),
        "embedding": (converted(MINILM), "embed", ["--source", snapshot(MINILM)]),
        "reranker": (converted(MS_MARCO), "rerank", ["--source", snapshot(MS_MARCO)]),
    }[kind]
    with endmark_server(model, *arguments, engine="default", env={"ENDMARK_CACHE": str(tmp_path)}) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
        options = ["--checks", "not_a_server_error", "--include-path-regex", paths, "-n", "40", "--phases", "fuzzing"]
        result = subprocess.run(
            [*command, *options, "--request-timeout", "120"], capture_output=True, text=True, cwd=tmp_path
        )
    assert result.returncode == 0, result.stdout[-3000:]
