"""Runs the probes in a child process, because Jinja's sandbox limits neither time nor memory."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from endmark.template.probes import Rendering, probes
from endmark.text import excerpt

MAX_TEMPLATE_CHARACTERS = 1 << 20
MAX_SECONDS = 3
MAX_MEMORY_BYTES = 512 << 20
_POLL_SECONDS = 0.02
# Elsewhere the kernel does not enforce an address-space limit, so the parent has to watch.
_KERNEL_LIMITS_MEMORY = sys.platform == "linux"


def render_probes(templates: Mapping[str, str]) -> Rendering:
    """Render a model's default template, and its `tool_use` one for tool calls, as engines choose them."""
    template = templates.get("default") or next(iter(templates.values()))
    tool_template = templates.get("tool_use", template)
    if "{" not in template:
        return Rendering(failure=f'it is not Jinja but the name "{excerpt(template)}"')
    if max(len(template), len(tool_template)) > MAX_TEMPLATE_CHARACTERS:
        return Rendering(failure=f"it is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
    return _render(template, tool_template)


@lru_cache(maxsize=32)
def _render(template: str, tool_template: str) -> Rendering:
    job = {
        "template": template,
        "tool_template": tool_template,
        "probes": probes(),
        "path": [entry for entry in sys.path if entry],
        "memory": MAX_MEMORY_BYTES,
        "seconds": MAX_SECONDS,
    }
    printed, broken = _run_worker(json.dumps(job).encode())
    results = [json.loads(line) for line in printed.split(b"\n")[:-1]]
    outputs = {result["probe"]: result["output"] for result in results if "output" in result}
    broken = next((result["broken"] for result in results if "broken" in result), broken)
    if broken:
        return Rendering(outputs, excerpt(broken, 300), broken=True)
    if "answer" in outputs or "dialogue" in outputs:
        return Rendering(outputs)
    return Rendering(outputs, excerpt(next(r["failure"] for r in results if "failure" in r), 300))


def _run_worker(job: bytes) -> tuple[bytes, str | None]:
    """What the worker printed, and why it did not finish, if it did not."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py"))]
    deadline = time.monotonic() + MAX_SECONDS
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as worker:
        assert worker.stdin is not None
        try:
            # The worker reads the whole job before it runs any of it, so this cannot block for long.
            with suppress(BrokenPipeError), worker.stdin:
                worker.stdin.write(job)
            worker.stdin = None
            while not (overrun := _overrun(worker.pid, deadline)):
                with suppress(subprocess.TimeoutExpired):
                    printed = worker.communicate(timeout=_POLL_SECONDS)[0]
                    return printed, "it crashes the renderer" if worker.returncode else None
        finally:
            worker.kill()
        return worker.communicate()[0], overrun


def _overrun(pid: int, deadline: float) -> str | None:
    if time.monotonic() > deadline:
        return f"it does not finish in {MAX_SECONDS} seconds"
    if not _KERNEL_LIMITS_MEMORY:
        import psutil

        with suppress(psutil.Error):
            # On Windows a virtual environment's python is a launcher with the real one as its child.
            processes = [parent := psutil.Process(pid), *parent.children()]
            if any(process.memory_info().rss > MAX_MEMORY_BYTES for process in processes):
                return "it runs out of memory"
    return None
