"""Who gets past the guard, and with what."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import Response

from endmark.serve.http.guard import Access, Guard


def test_a_request_leaves_the_queue_once_its_reply_is_sent():
    guard, statuses = Guard(Response(), Access(max_requests=1)), []

    async def ask(extra_fields):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})

        async def send(message):
            if "status" in message:
                statuses.append(message["status"])
            for _ in range(extra_fields.get(message["type"], 0)):
                await ask({})

        await guard({"type": "http", "method": "GET", "path": "/props", "headers": []}, messages.get, send)

    asyncio.run(ask({"http.response.start": 1, "http.response.body": 2}))
    assert statuses == [200, 429, 200, 200]


def ask(method="POST", path="/completion", body=b"{}", headers=None, **access):
    async def scenario():
        transport = httpx.ASGITransport(Guard(Response(), Access(max_requests=1, **access)))
        async with httpx.AsyncClient(transport=transport, base_url="http://192.168.1.5:8080") as client:
            return await client.request(method, path, content=body, headers=headers)

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("http://localhost:5173", "localhost:8080"),
        ("http://tauri.localhost", "localhost:8080"),
        ("https://127.0.0.2", "any.example"),
        ("http://[::1]:3000", "[::1]:8080"),
        ("http://192.168.1.5:3000", "192.168.1.5:8080"),
        ("http://10.0.0.9:80", "10.0.0.9:80"),
        ("https://chat.example", "any.example"),
        ("vscode-webview://abc", "any.example"),
        ("file://", "any.example"),
    ],
)
def test_origins_that_need_no_api_key(origin, host):
    for method in "OPTIONS", "POST":
        reply = ask(method, headers={"Origin": origin, "Host": host}, origins=("https://chat.example",))
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        "http://site.example:8080",
        "http://localhost.site.example",
        "http://127.0.0.1.site.example",
        "http://10.0.0.9",
        "null",
        "http://[",
    ],
)
def test_origins_that_need_the_api_key(origin):
    headers = {"Origin": origin, "Host": "site.example:8080"}
    for method in "OPTIONS", "POST":
        reply = ask(method, headers=headers, origins=("https://chat.example",))
        assert (reply.status_code, "--allow-origin" in reply.text) == (403, True)
        assert "Access-Control-Allow-Origin" not in reply.headers
    without = ask(headers=headers, api_key="k")
    assert (without.status_code, "Access-Control-Allow-Origin" in without.headers) == (401, False)
    asked = ask("OPTIONS", headers=headers | {"Access-Control-Request-Headers": "x-api-key"}, api_key="k")
    assert asked.headers["Access-Control-Allow-Headers"] == "x-api-key"
    keyed = ask(headers=headers | {"X-Api-Key": "k"}, api_key="k")
    assert (keyed.status_code, keyed.headers["Access-Control-Allow-Origin"]) == (200, origin)


def test_programs_work_under_any_host():
    assert ask(headers={"Host": "site.example"}).status_code == 200


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *((path, 200) for path in ("/", "/v1/health", "/bundle.js", "/_app/immutable/assets/bundle.B-x_1.css")),
        *((path, 401) for path in ("/openapi.json", "/slots", "/slots%3f.js", "/a/%2e%2e/b.js", "/props%23.css")),
    ],
)
def test_routes_that_need_no_api_key(path, status):
    assert (ask("GET", path, api_key="k").status_code, ask("POST", path, api_key="k").status_code) == (status, 401)


def test_a_bodys_structure_is_counted_and_its_text_is_not():
    assert ask(body=json.dumps({"prompt": '\\"[{,' * 700_000, "input": [[5] * 512] * 2048})).status_code == 200
    for intricate in ["\\", *[[]] * 300_000], [""] * 700_000, [0] * 2_300_000:
        assert ask(body=json.dumps(intricate)).status_code == 413
