"""Streams that wait, and an engine that is stuck or only slow."""

import asyncio
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress

import psutil
import pytest

from endmark.backends import watchdog
from endmark.serve.requests import Completion
from support.engines import endmark_server
from support.real_models import MINILM, SMOL, converted
from support.scripted import FIM, scripted
from support.sessions import in_session

HI = [{"role": "user", "content": "Hi"}]
PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions", "/completion", "/infill")
ANY_DIALECT = {"messages": HI, "input": "Hi", "prompt": "Hi", "input_prefix": "", "input_suffix": "", "stream": True}


@contextmanager
def slot_taken(server):
    body = json.dumps({"prompt": "a", "ignore_eos": True, "n_probs": 1}).encode()
    with socket.create_connection(("127.0.0.1", server.base_url.port)) as busy:
        busy.sendall(b"POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        while not server.get("/slots").json()[0]["is_processing"]:
            pass
        yield


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_stream_that_waits_gets_headers_and_comments_unless_it_is_overlong(engine):
    overlong = {"messages": [{"role": "user", "content": "a " * 40_000}], "stream": True}
    with (
        endmark_server(scripted(values=FIM), "-c", 32768, "-t", 1, "-np", 1, engine=engine) as server,
        ThreadPoolExecutor(len(PATHS) + 1) as pool,
    ):

        def opened(path):
            request = server.build_request("POST", path, json=ANY_DIALECT | {"sse_ping_interval": 1})
            reply = server.send(request, stream=True)
            lines = reply.iter_lines()
            return reply.status_code, next(lines), lines

        with slot_taken(server):
            refused = pool.submit(server.post, PATHS[0], json=overlong)
            streams = list(pool.map(opened, PATHS))
        for status, first, rest in streams:
            assert (status, first, " Paris" in "".join(rest)) == (200, ":", True)
        assert (refused.result().status_code, refused.result().json()["error"]["n_ctx"]) == (400, 32768)


def engines():
    return [child for child in psutil.Process().children(recursive=True) if child.net_connections()]


async def complete(session, **fields):
    return await session.service.complete(Completion(**{"prompt": "a", "n_predict": 9} | fields), native=True)


async def start_and_disconnect(session, **fields):
    with suppress(TimeoutError):
        await asyncio.wait_for(complete(session, **fields), 0.5)
        pytest.fail("it was meant to take longer")


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_an_engine_that_ignores_a_cancellation_is_restarted(engine, monkeypatch, caplog):
    async def use(session):
        client = session.served.engine.client
        address = client.url
        if engine == "b9222":
            await start_and_disconnect(session, grammar='root ::= ([a-z]{0,40} " "?){0,40}')
        else:
            async with aclosing(await complete(session, stream=True, n_predict=200, ignore_eos=True)) as events:
                await anext(events)
                engines()[-1].suspend()
        async with asyncio.timeout(120):
            while client.url == address or not await client.is_healthy():
                await asyncio.sleep(0.1)
        return (await complete(session))["content"]

    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 1)
    assert in_session(scripted(), engine, monkeypatch, use) == "The capital of France is Paris."
    assert "stuck on a request that was cancelled" in caplog.text


def test_a_slow_prompt_causes_no_restart_whoever_disconnects(monkeypatch, caplog):
    """This build says nothing during a batch, which takes many times the least that the watchdog waits."""

    async def use(session):
        workload = session.served.engine.client.workload
        await start_and_disconnect(session, prompt="Bees dance. " * 60)
        wanted = asyncio.create_task(complete(session, prompt="Rockets burn fuel. " * 45, n_predict=1))
        await start_and_disconnect(session)
        reply = await wanted
        while workload.cancelled_at:
            await asyncio.sleep(0.1)
        return reply["tokens_predicted"]

    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_LEAST_TOKENS", 4)
    assert in_session(converted(SMOL, "q8_0"), "b9222", monkeypatch, use, context=512) == 1
    assert "restarted" not in caplog.text


@pytest.mark.parametrize("engine", ["default", "embedded"])
def test_long_texts_are_tokenized_within_two_gigabytes(engine):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    started = endmark_server(converted(MINILM), "-t", 1, engine=engine, preexec_fn=cap)
    with started as server, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: server.post("/tokenize", json={"content": "." * (1 << 20)}), range(8))
        assert [len(reply.json()["tokens"]) for reply in replies] == [1 << 20] * 8
