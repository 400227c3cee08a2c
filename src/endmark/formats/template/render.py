"""Renders a model's chat templates, in Jinja or in Go, on the probe chats or on a user's own chat."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from endmark.errors import SourceError
from endmark.formats.template import chats, shapes
from endmark.formats.template.probes import PROBE_TIME, Rendering, Rewrite, probes
from endmark.formats.template.process import run_worker
from endmark.text import excerpt

MAX_TEMPLATE_CHARACTERS = 1 << 20
_LEAST_ROWS_PER_SECOND = 200


def render_probes(templates: Mapping[str, str], now: int = PROBE_TIME) -> Rendering | None:
    """Render a model's default template, and its `tool_use` one for tool calls, as engines choose them."""
    if not templates:
        return None
    template, tool_template = _chosen(templates)
    if "{" not in template:
        return Rendering(failure=f'it is not Jinja but the name "{excerpt(template)}"')
    if max(len(template), len(tool_template)) > MAX_TEMPLATE_CHARACTERS:
        return Rendering(failure=f"it is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
    return _render(template, tool_template, now)


def render_chat(templates: Mapping[str, str], variables: Mapping[str, Any]) -> str:
    """Render a user's own chat, with today's date, as an engine would."""
    template, tool_template = _chosen(templates)
    chat = {"name": "", "expected_texts": [], "uses_tools": bool(variables.get("tools")), "contexts": [variables]}
    job = {"chats": [chat], "probes": [], "last_basic_chat": None}
    printed, broken = run_worker(job | {"template": template, "tool_template": tool_template})
    result = {"broken": broken} if broken else json.loads(printed.partition(b"\n")[0])
    if "text" not in result:
        cause = excerpt(result.get("refusal") or result.get("broken", ""), 300)
        raise SourceError(f"the source's template fails on this chat: {cause}")
    return str(result["text"])


def render_rows(
    templates: Mapping[str, str], variables: Mapping[str, str], rows: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, str]], str | None]:
    """For each training chat, its `text` or the template's `refusal`. If the template breaks, fewer, and the cause."""
    template, tool_template = _chosen(templates)
    job = {
        "template": template,
        "tool_template": tool_template,
        "variables": variables,
        "rows": rows,
        "now": PROBE_TIME,
    }
    printed, broken = run_worker(job, further_seconds=len(rows) // _LEAST_ROWS_PER_SECOND)
    results = json.loads(b"[%b]" % printed.rpartition(b"\n")[0].replace(b"\n", b","))
    return (results[:-1], results[-1]["broken"]) if results and "broken" in results[-1] else (results, broken)


def render_go_probes(template: str, now: int = PROBE_TIME) -> Rendering:
    """Render an Ollama template. A failure may be the translation's, so it is never blamed on the template."""
    from endmark.formats.template.go_template import PENDING_RESPONSE, Untranslatable, go_to_jinja, writes_end_of_turn

    try:
        translated = go_to_jinja(template, now)
    except Untranslatable as error:
        return Rendering(failure=excerpt(str(error)))
    rendering = _render(translated, translated, now)
    # Only plain chats are rendered as Ollama would: it merges messages in a row, and has its own form of tools.
    basic = {name: text.partition(PENDING_RESPONSE)[0] for name, text in rendering.chats.items() if name in chats.PLAIN}
    outputs = {name: text.replace(PENDING_RESPONSE, "") for name, text in rendering.outputs.items()}
    return (
        Rendering(outputs, rendering.failure, chats=basic) if writes_end_of_turn(template) else Rendering(chats=basic)
    )


def _chosen(templates: Mapping[str, str]) -> tuple[str, str]:
    """The template for plain chats, and the one for chats with tools."""
    template = templates.get("default") or next(iter(templates.values()))
    return template, templates.get("tool_use", template)


@lru_cache(maxsize=32)
def _render(template: str, tool_template: str, now: int) -> Rendering:
    job = {
        "probes": probes(),
        "chats": list(map(shapes.with_shapes, chats.chats())),
        "last_basic_chat": chats.BASIC[-1],
    }
    printed, broken = run_worker(job | {"template": template, "tool_template": tool_template, "now": now})
    results = [json.loads(line) for line in printed.split(b"\n")[:-1]]
    outputs = {result["probe"]: result["output"] for result in results if "output" in result}
    if broken := next((result["broken"] for result in results if "broken" in result), broken):
        return Rendering(outputs, excerpt(broken, 300), broken=True)
    dialect = frozenset(tuple(part) for result in results for part in result.get("dialect", ()))
    if "answer" not in outputs and "dialogue" not in outputs:
        return Rendering(outputs, excerpt(next(r["failure"] for r in results if "failure" in r), 300), dialect=dialect)
    of_chats = [result for result in results if "chat" in result]
    prompts = {result["chat"]: result["text"] for result in of_chats if "text" in result}
    return Rendering(
        outputs,
        chats=prompts,
        refusals={result["chat"]: result["refusal"] for result in of_chats if "refusal" in result},
        drops=frozenset(result["chat"] for result in of_chats if "drops" in result),
        dialect=dialect,
        lost_shapes=shapes.losses(results, prompts),
        content_loops=frozenset(loop for result in results for loop in result.get("content_loops", ())),
        rewrite=next((Rewrite(**result["rewrite"]) for result in results if "rewrite" in result), None),
    )
