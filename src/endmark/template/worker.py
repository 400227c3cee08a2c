"""The process in which templates run: a job on standard input, one JSON line out per result.

It is started as a bare script and imports nothing from endmark, which keeps it quick to start.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from typing import Any

_MAX_OUTPUT_CHARACTERS = 1 << 18
_MAX_UNDEFINED_VARIABLES = 8


class _OutputTooLong(Exception):
    pass


def _refuse(message: str) -> str:
    raise ValueError(message)


def _to_json(value: Any, indent: int | None = None, separators: Any = None, **_: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, default=str)


def _environment() -> Any:
    from jinja2 import ChainableUndefined
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import SandboxedEnvironment

    class GenerationTag(Extension):
        """transformers marks the assistant's text with this tag for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    # Not the immutable sandbox: llama.cpp lets a template append to its own lists, and some do.
    environment = SandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, GenerationTag],
        undefined=ChainableUndefined,
        optimized=False,
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads, fromjson=json.loads)
    environment.globals["strftime_now"] = time.strftime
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
            return "".join(pieces)
        except UndefinedError as error:
            needed = re.fullmatch(r"'(\w+)' is undefined", str(error))
            if not needed or needed[1] in supplied or len(supplied) == _MAX_UNDEFINED_VARIABLES:
                raise
            supplied[needed[1]] = ""


def _run_probe(template: Any, probe: dict[str, Any]) -> dict[str, Any]:
    # A template that refuses every spelling still shows its delimiters once its refusals are ignored.
    handlers: list[Callable[[str], str]] = [_refuse] if probe["uses_tools"] else [_refuse, lambda _: ""]
    failures = []
    for on_refusal in handlers:
        for context in probe["contexts"]:
            try:
                output = _render(template, context, on_refusal)
            except (MemoryError, RecursionError, _OutputTooLong):
                raise
            except Exception as error:
                failures.append(f"it fails on a short conversation: {str(error)[:200]}")
                continue
            if all(marker in output for marker in probe["markers"]):
                return {"probe": probe["name"], "output": output}
    return {"probe": probe["name"], "failure": failures[0] if failures else "it leaves out the messages"}


def _report(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)


def _run(job: dict[str, Any]) -> None:
    from jinja2 import TemplateAssertionError, TemplateSyntaxError

    environment = _environment()
    compiled: dict[str, Any] = {}
    try:
        for probe in job["probes"]:
            text = job["tool_template"] if probe["uses_tools"] else job["template"]
            if text not in compiled:
                compiled[text] = environment.from_string(text)
            _report(_run_probe(compiled[text], probe))
    except TemplateAssertionError as error:
        _report({"failure": f"it needs an engine's own extension: {str(error.message)[:200]}"})
    except TemplateSyntaxError as error:
        _report({"broken": f"it does not parse: line {error.lineno}: {str(error.message)[:200]}"})
    except MemoryError:
        _report({"broken": "it runs out of memory"})
    except (RecursionError, SyntaxError):
        _report({"broken": "it nests or recurses too deeply"})
    except _OutputTooLong:
        _report({"broken": f"it writes more than {_MAX_OUTPUT_CHARACTERS:,} characters for three messages"})


def _main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    if sys.platform == "linux":
        import resource

        # The processor limit ends a loop even if the parent was killed before it could.
        for limit, most in (resource.RLIMIT_AS, job["memory"]), (resource.RLIMIT_CPU, job["seconds"] + 1):
            inherited = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (most if inherited < 0 else min(most, inherited),) * 2)
    _run(job)


if __name__ == "__main__":
    _main()
