"""Real Codex, Claude Code and the AI SDK, on loopback with a scripted model. Needs npm."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.engines import CACHE, endmark_server
from support.scripted import calling

HERE, QUESTION, PORT = Path(__file__).parent, "When is high tide?", {"port": "Brest"}
PACKAGES = (
    *("@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358"),
    *("ai@6.0.347", "@ai-sdk/openai@3.0.141", "@ai-sdk/anthropic@3.0.146", "zod@4"),
)


@pytest.fixture(scope="module")
def modules():
    folder = CACHE / "agents"
    if not (folder / "package-lock.json").exists():
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *PACKAGES], check=True)
    return folder / "node_modules"


def run(command, home, **variables):
    """With a home of its own, and none of this user's keys."""
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(list(map(str, command)), env=env, cwd=home, **options)


def mcp_server(home):
    return {"command": sys.executable, "args": [str(HERE / "mcp_server.py"), str(home / "calls")]}


def codex(modules, server, home):
    provider = f'{{name = "endmark", base_url = "{server.url}/v1", wire_api = "responses"}}'
    settings = {"model": "local", "model_provider": "endmark", "check_for_update_on_startup": False}
    settings |= {"analytics.enabled": False, "features.plugins": False, "mcp_servers.tides.required": True}
    settings |= {f"mcp_servers.tides.{key}": value for key, value in mcp_server(home).items()}
    lines = [f"model_providers.endmark={provider}", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]
    flags = [word for line in lines for word in ("-c", line)]
    return run([modules / ".bin" / "codex", "exec", *flags, "--skip-git-repo-check", QUESTION], home)


def claude_code(modules, server, home, **variables):
    program = ["node", modules / "@anthropic-ai" / "claude-code" / "cli-wrapper.cjs", "-p", QUESTION]
    tools = ["--mcp-config", json.dumps({"mcpServers": {"tides": mcp_server(home)}}), "--allowedTools", "mcp__tides"]
    variables |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "none"}
    return run([*program, *tools], home, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **variables)


@pytest.mark.parametrize("agent", [codex, claude_code])
@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_an_agent_calls_an_mcp_tool(modules, tmp_path, agent, engine):
    with endmark_server(calling("mcp__tides__high_tide", PORT), "-c", 32768, "-np", 1, engine=engine) as server:
        result = agent(modules, server, tmp_path)
    assert (result.returncode, result.stdout.strip().endswith("Done.")) == (0, True), result
    assert json.loads((tmp_path / "calls").read_text()) == PORT


def test_claude_code_finds_a_deferred_tool(modules, tmp_path):
    model = calling("ToolSearch", {"query": "select:mcp__tides__high_tide", "max_results": 1})
    with endmark_server(model, "-c", 32768, "-np", 1, "--", "--slots", env={"LLAMA_SERVER_SLOTS_DEBUG": "1"}) as server:
        result = claude_code(modules, server, tmp_path, ENABLE_TOOL_SEARCH="true")
        assert result.stdout.strip().endswith("Done."), result
        assert "The tool mcp__tides__high_tide is now available." in server.get("/slots").text


@pytest.mark.parametrize(("agent", "said"), [(codex, "ran out of room"), (claude_code, "Prompt is too long")])
def test_an_agent_knows_that_the_context_is_full(modules, tmp_path, agent, said):
    with endmark_server(calling("mcp__tides__high_tide", PORT), "-c", 2048) as server:
        result = agent(modules, server, tmp_path)
    assert said in result.stdout + result.stderr, result


def test_the_ai_sdk(modules, tmp_path):
    script = shutil.copy(HERE / "ai_sdk.mjs", modules.parent)
    with endmark_server(calling("high_tide", PORT), "-c", 2048) as server:
        result = run(["node", script, server.url], tmp_path)
    results = json.loads(result.stdout)
    for api in "chat", "responses", "messages":
        assert [(ports, text[-5:]) for ports, text in results[api]] == [(["Brest"], "Done.")] * 2, results
        assert "exceeds the available context size" in results[f"{api}, overlong"], results
    assert "store: false" in results["stored"]
