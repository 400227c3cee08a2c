"""Arguments that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from endmark.engines.profiles import ENGINES, OLDER_BUILDS
from endmark.errors import UsageError
from endmark.text import excerpt


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A GGUF file, or a source model's folder or hub name.", show_default=False),
]
Source = Annotated[
    str | None,
    Option("--source", metavar="S", help="The model that the GGUF came from: a folder or a hub name."),
]
Revision = Annotated[str | None, Option("--revision", metavar="REV", help="A branch, tag or commit on the hub.")]
Engines = Annotated[
    list[str] | None,
    Option(
        "--engine",
        metavar="E",
        help=f"An engine that must be right; may be repeated. {', '.join(ENGINES + OLDER_BUILDS)}.",
        show_default=ENGINES[0],
    ),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Your word on a token or pooling key, such as eot='<|end|>'."),
]
OutputFormat = Annotated[Format, Option("--format", help="For people or for programs.")]


def overrides(settings: list[str] | None) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not value:
            raise UsageError(f"--set takes KEY=VALUE, not {excerpt(setting)}")
        if parsed.setdefault(key, value) != value:
            raise UsageError(f"--set gives {excerpt(key)} two different values")
    return parsed
