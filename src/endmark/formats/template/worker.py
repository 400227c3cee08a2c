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
# The output must be the same on every run, so object addresses are removed and the date is fixed.
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+>")
_FROZEN_CLOCK = time.gmtime(1_700_000_000)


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


def _render_variants(template: Any, chat: dict[str, Any], on_refusal: Callable[[str], str]) -> Iterator[dict[str, str]]:
    """Render the variants of a chat or probe in turn. A result has `text`, and perhaps `drops`, or else `refusal`."""
    for context in chat["contexts"]:
        try:
            output = _render(template, context, on_refusal)
        except (MemoryError, RecursionError, _OutputTooLong):
            raise
        except Exception as error:
            yield {"refusal": str(error)[:200]}
            continue
        is_complete = all(text in output for text in chat["expected_texts"])
        yield {"text": output} if is_complete else {"text": output, "drops": "a message"}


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

    environment = _environment(time.localtime() if job.get("real_clock") else _FROZEN_CLOCK)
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
        for chat in job["chats"]:
            yield {"chat": chat["name"]} | _run_chat(template_for(chat), chat)
            if chat["name"] == job["last_basic_chat"]:
                yield {"dialect": sorted(environment.syntax_used | environment.reached)}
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
