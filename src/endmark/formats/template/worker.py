"""The process that renders chat templates. It reads a job from standard input, and prints a JSON line per result.

It is started as a bare script and imports nothing from endmark but dialect.py, so that it starts quickly.
"""

import gc
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, TextIO

# The last line that a complete run prints.
FINISHED = "finished\n"
_MAX_OUTPUT_CHARACTERS = 1 << 18
_MAX_OUTPUT_OF_ALL_ROWS = 1 << 27
_MAX_UNDEFINED_VARIABLES = 8
_MAX_SWITCHES = 24
# The output must be the same on every run, so object addresses are removed.
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+>")


class _OutputTooLong(Exception):
    pass


def _refuse(message: str) -> str:
    raise ValueError(message)


def _to_json(
    value: Any, indent: Any = None, separators: Any = None, ensure_ascii: bool = False, sort_keys: bool = False
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, sort_keys=sort_keys, indent=indent, separators=separators, default=str
    )


def import_jinja() -> ModuleType:
    """Import dialect.py, and with it all of Jinja that is needed."""
    return import_module(f"{__package__}.dialect" if __package__ else "dialect")


def _environment(now: time.struct_time) -> Any:
    from jinja2 import ChainableUndefined

    environment = import_jinja().RecordingEnvironment(
        {"tojson": _to_json, "from_json": json.loads, "fromjson": json.loads},
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=ChainableUndefined,
        optimized=False,
    )
    environment.globals["strftime_now"] = lambda layout: time.strftime(layout, now)
    return environment


def _render(template: Any, context: dict[str, Any], on_refusal: Callable[[str], str]) -> str:
    """Render, supplying an empty string for each variable that the template turns out to need."""
    from jinja2 import UndefinedError

    supplied: dict[str, str] = {}
    while True:
        pieces, size = [], 0
        try:
            fresh = json.loads(json.dumps(context))
            for piece in template.generate({**supplied, **fresh, "raise_exception": on_refusal}):
                pieces.append(piece)
                size += len(piece)
                if size > _MAX_OUTPUT_CHARACTERS:
                    raise _OutputTooLong
            return _ADDRESS.sub(">", "".join(pieces))
        except UndefinedError as error:
            needed = re.fullmatch(r"'(\w+)' is undefined", str(error))
            if not needed or needed[1] in supplied or len(supplied) == _MAX_UNDEFINED_VARIABLES:
                raise
            supplied[needed[1]] = ""


def _attempt(template: Any, context: dict[str, Any], on_refusal: Callable[[str], str] = _refuse) -> dict[str, str]:
    """The result has `text`, or else `refusal`."""
    try:
        return {"text": _render(template, context, on_refusal)}
    except (MemoryError, RecursionError, _OutputTooLong):
        raise
    except Exception as error:
        return {"refusal": str(error)[:200]}


def _render_variants(template: Any, chat: dict[str, Any], on_refusal: Callable[[str], str]) -> Iterator[dict[str, Any]]:
    """Render the variants of a chat or probe in turn. A result has `drops` if its text lacks a message."""
    for variant, context in enumerate(chat["contexts"]):
        result: dict[str, Any] = {"variant": variant, **_attempt(template, context, on_refusal)}
        is_complete = "refusal" in result or all(text in result["text"] for text in chat["expected_texts"])
        yield result if is_complete else result | {"drops": "a message"}


def _run_probe(template: Any, probe: dict[str, Any]) -> dict[str, Any]:
    # If a template raises on every variant, ignoring `raise_exception` still shows its special tokens.
    handlers: list[Callable[[str], str]] = [_refuse] if probe["uses_tools"] else [_refuse, lambda _: ""]
    failures = []
    for on_refusal in handlers:
        for result in _render_variants(template, probe, on_refusal):
            if "refusal" in result:
                failures.append(f"it fails on a short conversation: {result['refusal']}")
            elif "drops" not in result:
                return {"probe": probe["name"], "output": result["text"]}
    return {"probe": probe["name"], "failure": failures[0] if failures else "it leaves out the messages"}


def _run_chat(template: Any, chat: dict[str, Any]) -> dict[str, Any]:
    """Render the first variant of the chat that keeps every message, or else the first that renders at all."""
    results = []
    for result in _render_variants(template, chat, _refuse):
        if "refusal" not in result and "drops" not in result:
            return result
        results.append(result)
    return min(results, key=lambda result: "refusal" in result)


def _run_shapes(template: Any, chat: dict[str, Any], variant: int) -> Iterator[dict[str, Any]]:
    """Render the variant that the template accepted in each other shape, as strictly as transformers does."""
    plain = chat["contexts"][variant]
    for name, messages in chat.get("shapes", {}).items():
        context = plain | {"messages": messages[variant]}
        with template.environment.like_transformers():
            result = _attempt(template, context)
            fails_anyway = "refusal" in result and "refusal" in _attempt(template, plain)
        yield {"shape": name} | (_attempt(template, context) if fails_anyway else result)


def _find_rewrite(template: Any, chat: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Empty if the prompt of the earlier request, up to the end of its last message, starts that of the whole chat."""
    whole, after = chat["contexts"][result["variant"]], chat["continues_after"]
    shorter = whole | {"messages": whole["messages"][:-2]}

    def history(switch: dict[str, bool]) -> str:
        return "".join(_attempt(template, shorter | switch).get("text", "").rpartition(after)[:2])

    if result["text"].startswith(earlier := history({})):
        return {}

    def keeps_history(switch: dict[str, bool]) -> bool:
        # A switch such as enable_thinking may hide the difference, but changes the earlier prompt too.
        return _attempt(template, whole | switch).get("text", "").startswith(earlier) and history(switch) == earlier

    names = sorted(template.environment.unset_variables)[:_MAX_SWITCHES]
    switch = next(filter(keeps_history, ({name: value} for name in names for value in (True, False))), {})
    return {"rewrite": {"chat": chat["name"], "earlier": earlier, "later": result["text"], "switch": switch}}


def _run_chats(template_for: Callable[[dict[str, Any]], Any], job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    results = []
    for chat in job["chats"]:
        results.append(_run_chat(template := template_for(chat), chat))
        yield {"chat": chat["name"]} | results[-1]
        if chat["name"] == job["last_basic_chat"]:
            yield {"dialect": sorted(template.environment.syntax_used | template.environment.reached)}
    # These come after the dialect was taken, as llama-server renders nothing like them when it starts.
    rewrite: dict[str, Any] = {}
    for chat, result in zip(job["chats"], results, strict=True):
        yield from _run_shapes(template_for(chat), chat, result["variant"])
        if "continues_after" in chat and "text" in result and not rewrite:
            rewrite = _find_rewrite(template_for(chat), chat, result)
    if job["last_basic_chat"]:
        yield rewrite | {"content_loops": sorted(template.environment.content_loops)}


def _run_rows(templates: list[Any], job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Render training chats as transformers does, with no second try."""
    size = 0
    for row in job["rows"]:
        try:
            text = templates[bool(row.get("tools"))].render(job["variables"], raise_exception=_refuse, **row)
        except (MemoryError, RecursionError):
            raise
        except Exception as error:
            yield {"refusal": str(error)[:200]}
            continue
        if (size := size + len(text)) > _MAX_OUTPUT_OF_ALL_ROWS:
            raise MemoryError
        yield {"text": text}


def _results(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from jinja2 import TemplateSyntaxError

    environment = _environment(time.gmtime(job["now"]) if "now" in job else time.localtime())
    compiled: dict[str, Any] = {}

    def template_for(probe: dict[str, Any]) -> Any:
        text = job["tool_template"] if probe["uses_tools"] else job["template"]
        if text not in compiled:
            compiled[text] = environment.compiled(text)
        return compiled[text]

    try:
        if "rows" in job:
            gc.enable()  # Thousands of renderings leave too many cycles.
            yield from _run_rows([template_for({"uses_tools": each}) for each in (False, True)], job)
            return
        yield from _run_chats(template_for, job)
        for probe in job["probes"]:
            yield _run_probe(template_for(probe), probe)
    except TemplateSyntaxError as error:
        yield {"broken": f"it does not parse: line {error.lineno}: {str(error.message)[:200]}"}
    except MemoryError:
        yield {"broken": "it runs out of memory"}
    except (RecursionError, SyntaxError):
        yield {"broken": "it nests or recurses too deeply"}
    except _OutputTooLong:
        yield {"broken": f"it writes more than {_MAX_OUTPUT_CHARACTERS:,} characters for three messages"}


def _limit(memory: int, seconds: int) -> None:
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as sizes:  # noqa: PTH123
            memory += int(sizes.read().split()[0]) * resource.getpagesize()
        # The processor limit ends a loop even if the parent was killed before it could.
        for limit, most in (resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, seconds + 1):
            inherited = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (most if inherited < 0 else min(most, inherited),) * 2)


def run(job: dict[str, Any], output: TextIO) -> None:
    """Run the job. Call this only in a child process, as it puts the whole process under the job's limits."""
    _limit(job["memory"], job["seconds"])
    gc.disable()
    for result in _results(job):
        print(json.dumps(result), file=output, flush=True)
    print(FINISHED, end="", file=output, flush=True)


if __name__ == "__main__":
    _job = json.load(sys.stdin)
    sys.path[:] = [*_job["path"], _job["folder"]]
    run(_job, os.fdopen(sys.stdout.fileno(), "w", newline="\n"))
