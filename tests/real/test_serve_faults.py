"""`endmark serve` under load and faults."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from support.command import assert_refused, run
from support.engines import endmark_server, engine_choice, free_port, llama_server
from support.real_models import E5, MINILM, MS_MARCO, SMOL, converted, rewrite, snapshot

LONG = {"prompt": "Once", "max_tokens": 1500, "ignore_eos": True}


def smol(*arguments, **options):
    return endmark_server(converted(SMOL, "q8_0"), "-c", 2048, *arguments, **options)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_key_and_the_limits():
    with smol("--queue", 1, env={"ENDMARK_API_KEY": "key"}) as server:
        for path in "/props", "/v1/models", "/openapi.json", "/slots", "/health/../props":
            assert server.get(path, headers={"Authorization": "Bearer other"}).status_code == 401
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
def test_a_hang_up_cancels_the_generation(stream):
    model = converted(SMOL, "q8_0")
    with (
        llama_server(model, "-c", 2048, "--slots") as engine,
        endmark_server(model, "--upstream", engine.url) as server,
    ):

        def busy():
            return [slot for slot in engine.get("/slots").json() if slot["is_processing"]]

        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 1900,
            "ignore_eos": True,
            "stream": stream,
        }
        with pytest.raises(httpx.ReadTimeout), server.stream("POST", "/v1/chat/completions", json=body, timeout=2):
            assert busy()
            raise httpx.ReadTimeout("hanging up")
        wait_for(lambda: not busy())
        assert (
            max(slot["next_token"][0]["n_decoded"] for slot in engine.get("/slots").json() if "next_token" in slot)
            < 1000
        )


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_dead_engine_is_an_error_and_is_restarted_and_none_outlives_us(tmp_path, engine):
    model = Path(shutil.copy(converted(SMOL, "q8_0"), tmp_path))
    with endmark_server(model, "-c", 2048, engine=engine) as server:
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


def test_sigterm_drains():
    with (
        smol() as server,
        server.stream("POST", "/v1/completions", json=LONG | {"stream": True, "max_tokens": 30}) as reply,
    ):
        server.process.terminate()
        assert reply.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_64_clients_get_their_own_replies(engine):
    with smol(engine=engine) as server, ThreadPoolExecutor(64) as pool:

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
    serve = ("serve", converted(SMOL), "--port", free_port(), "--upstream")
    assert_refused(run(*serve, f"http://127.0.0.1:{free_port()}"), "does not answer")
    with llama_server(converted(E5), "--embeddings") as engine:
        assert_refused(run(*serve, engine.url), "another vocabulary")


@pytest.mark.parametrize("kind", ["chat", "embedding", "reranker"])
def test_no_request_gives_a_server_error(tmp_path, kind):
    model, paths, arguments = {
        "chat": (converted(SMOL, "q8_0"), "complet|token", ["-c", 16]),
        "embedding": (converted(MINILM), "embed", ["--source", snapshot(MINILM)]),
        "reranker": (converted(MS_MARCO), "rerank", ["--source", snapshot(MS_MARCO)]),
    }[kind]
    with endmark_server(model, *arguments, env={"ENDMARK_CACHE": str(tmp_path)}) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
        options = ["--checks", "not_a_server_error", "--include-path-regex", paths, "-n", "40", "--phases", "fuzzing"]
        result = subprocess.run(
            [*command, *options, "--request-timeout", "120"], capture_output=True, text=True, cwd=tmp_path
        )
    assert result.returncode == 0, result.stdout[-3000:]
