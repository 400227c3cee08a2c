"""Arguments that several commands share."""

import os
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from endmark.engines.registry import APPS, PROFILES
from endmark.errors import UsageError
from endmark.text import excerpt

MODEL_HELP = "a GGUF file, a folder, org/repo[:QUANT], org/repo/file.gguf, a URL or ollama:NAME"
FORCE_HELP = "use the pooling, head and dense layers of a --source that is only a relative of the model"


def add_model(parser: ArgumentParser, many: bool = False, help_text: str = MODEL_HELP) -> None:
    """MODEL, and the options that say how to read it."""
    parser.add_argument("model", metavar="MODEL", nargs="*" if many else None, help=help_text)
    add_evidence(parser)


def add_evidence(parser: ArgumentParser) -> None:
    help_text = "the model that the GGUF came from, or a fine-tune's base: a folder, a hub name, or auto"
    parser.add_argument("--source", metavar="S", help=help_text)
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help='set a token, add_*, pre, pooling or hyperparameter key yourself, such as eot="<|end|>"; may be repeated',
    )


def add_template(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--template", metavar="FILE", help="use this chat template: a Jinja file, source, or for Ollama gguf"
    )
    help_text = "make the chat template accept what agents send, such as a late system message or text parts"
    parser.add_argument("--lenient", action="store_true", help=help_text)


def engine(name: str) -> str:
    if app := APPS.get(name.lower()):
        print(f"endmark: {app.explanation}", file=sys.stderr)
    return name


def add_engines(parser: ArgumentParser) -> None:
    names = ", ".join([*PROFILES, *APPS])
    help_text = f"the engine to check for (for a GGUF, llama.cpp by default): {names}, or all; may be repeated"
    parser.add_argument("--engine", metavar="E", type=engine, action="append", default=[], help=help_text)


def add_format(parser: ArgumentParser, *further: str) -> None:
    parser.add_argument("--format", choices=("text", "json", *further), default="text", help="text by default")


def rule_id(name: str) -> str:
    from endmark.checks.catalogue import RULES

    if name not in RULES:
        raise UsageError(f"no rule is called {excerpt(name)}; `endmark rules` lists them")
    return name


def is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112 - Path.is_dir raises on a name that is too long.


def evidence(arguments: Namespace) -> dict[str, Any]:
    """The options of `add_evidence`, as the API takes them."""
    overrides: dict[str, str] = {}
    for setting in arguments.set:
        key, equals, value = setting.partition("=")
        if not equals or not value:
            raise UsageError(f"--set takes KEY=VALUE, not {excerpt(setting)}")
        if overrides.setdefault(key, value) != value:
            raise UsageError(f"--set gives {excerpt(key)} two different values")
    return {"source": arguments.source, "revision": arguments.revision, "overrides": overrides}
