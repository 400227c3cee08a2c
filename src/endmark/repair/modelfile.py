"""A Modelfile that gives a repaired GGUF all that its Ollama manifest had (`parser/parser.go`)."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from endmark.errors import WriteError
from endmark.formats.ollama.manifest import OllamaModel
from endmark.text import excerpt

# Ollama's parser has no escapes: a value ends at the first line that ends with three quotes.
_ENDS_A_VALUE = re.compile(r'"""(?=\s*[\r\n])')
_ROLES = ("system", "user", "assistant")
# The parser takes a parameter that has the name of a command for that command.
_COMMANDS = re.compile("model|draft|adapter|template|system|license|renderer|parser|requires|capability|message")


def modelfile(model: OllamaModel, parts: list[Path]) -> str:
    commands = [("FROM", f"./{part.name}") for part in parts]
    commands += [(command, str(path.resolve())) for command, path in model.files]
    if model.template:
        # An empty comment parts the quotes and renders as nothing.
        commands.append(("TEMPLATE", _ENDS_A_VALUE.sub('""{{/* */}}"', model.template)))
    commands += [*model.texts, *map(_message, model.messages)]
    lines = [_line(command, value) for command, value in commands]
    lines += _parameter_lines(model.parameters)
    lines += [f"# {loss}" for loss in losses(model)]
    return "\n".join(lines) + "\n"


def losses(model: OllamaModel) -> list[str]:
    """A sentence for each thing that no Modelfile can give back."""
    lost = [f"its {excerpt(kind)} layer" for kind in model.other_layers]
    fields = {field for message in model.messages for field, value in message.items() if value}
    lost += [f"the {excerpt(field)} of its messages" for field in sorted(fields - {"role", "content"})]
    for command, value in ("TEMPLATE", model.template), *model.texts, *map(_message, model.messages):
        if _as_parsed(value) != value:
            lost.append(f"the invisible characters in its {command}")
    return [f"A Modelfile cannot hold {what}." for what in dict.fromkeys(lost)]


def _message(message: Mapping[str, Any]) -> tuple[str, str]:
    role = message["role"].lower()
    if role in _ROLES:
        return f"MESSAGE {role}", message["content"]
    # MESSAGE refuses any other role, such as a tool's. This is the form that the parser turns it into.
    return "PARAMETER message", f"{role}: {message['content']}"


def _parameter_lines(parameters: Mapping[str, Any]) -> Iterator[str]:
    for name, values in parameters.items():
        if not re.fullmatch(r"\w+", name, re.ASCII) or _COMMANDS.fullmatch(name):
            raise WriteError(f"a Modelfile cannot hold the parameter {excerpt(name)}")
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str):
                yield _line(f"PARAMETER {name}", value)
            elif value is not None:
                yield f"PARAMETER {name} {json.dumps(value)}"


def _as_parsed(value: str) -> str:
    """The parser drops what it cannot print."""
    return "".join(c for c in value if c.isprintable() or c in "\t\r\n")


def _line(command: str, value: str) -> str:
    parsed = _as_parsed(value)
    if _ENDS_A_VALUE.search(parsed):
        raise WriteError(f"a Modelfile cannot hold this model's {command}, as a line of it ends with three quotes")
    is_bare = parsed == value and re.fullmatch(r'[^\s"]+', value)
    return f"{command} {value}" if is_bare else f'{command} """{value}"""'
