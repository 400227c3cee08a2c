"""Connections that an engine has given up. A real one shows this in one request of a thousand, so it is acted here."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from endmark.backends.client import Client
from endmark.backends.errors import EngineError


@asynccontextmanager
async def engine_that_answers(times):
    """A client, and the requests that were dropped. Each connection is offered for more, and dropped after `times`."""
    connections, dropped = [], []

    async def answer(request):
        connections.append(request.transport)
        if connections.count(request.transport) > times:
            dropped.append(request.path)
            request.transport.abort()
        await asyncio.sleep(0)
        return web.Response(body=b'data: {"n": 1}\n\n' if request.path == "/stream" else b'{"n": 1}')

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    client = Client(f"http://127.0.0.1:{runner.addresses[0][1]}", None)
    try:
        yield client, dropped
    finally:
        await client.close()
        await runner.cleanup()


def test_a_call_outlives_any_number_of_stale_connections():
    async def scenario():
        async with engine_that_answers(1) as (client, dropped):
            await asyncio.gather(*(client.call("/call", {}) for _ in range(6)))
            assert await client.call("/call", {}) == {"n": 1}
            assert dropped == ["/call"]

    asyncio.run(scenario())


def test_a_streams_connection_is_not_used_again():
    async def scenario():
        async with engine_that_answers(1) as (client, dropped):
            for _ in range(3):
                assert [event async for event in client.events("/stream", {})] == [{"n": 1}]
            assert dropped == []

    asyncio.run(scenario())


def test_an_engine_that_drops_every_request_gets_it_twice_at_most():
    async def scenario():
        async with engine_that_answers(0) as (client, dropped):
            with pytest.raises(EngineError, match="does not answer"):
                await client.call("/call", {})
            assert len(dropped) == 2

    asyncio.run(scenario())
