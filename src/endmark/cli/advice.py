"""Makes the commands in a piece of advice ready to paste, with the user's model and flags."""

import os
from argparse import Namespace
from dataclasses import replace
from itertools import count

from endmark.advice import Advice, Command
from endmark.api.reports import Report
from endmark.cli import options
from endmark.cli.output import command_line
from endmark.errors import EndmarkError
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS
from endmark.locate.names import is_hub_name, redacted

_EVIDENCE = ("--source", "--revision", "--set")
# The user's own flags that each command must repeat, to see the model the same way.
_REPEATED = {
    "check": (*_EVIDENCE, "--engine"),
    "fix": (*_EVIDENCE, "--engine", "--template", "--from", "--lenient"),
    "serve": (*_EVIDENCE, "--template", "--lenient"),
    "export": _EVIDENCE,
    "undo": (),
}


def command(name: str, model: str, arguments: Namespace, *further: str) -> str:
    """`further` outranks what the user gave."""
    settings = {word.partition("=")[0] for word in further}
    words = ["endmark", name, as_an_argument(model)]
    for flag, *value in options.given_flags(arguments):
        is_outranked = value[0].partition("=")[0] in settings if flag == "--set" else flag in further
        if flag in _REPEATED[name] and not is_outranked:
            words += [flag, *value]
    words += further
    if name == "export":
        words += ["-o", _output("contract", model, arguments)]
    elif name == "fix" and "--in-place" not in further:
        words += ["-o", _output("fixed" if _is_a_source(model) else "fixed.gguf", model, arguments)]
    return command_line(words)


def completed(advice: str, model: str, arguments: Namespace) -> str:
    """A plain string has no commands, and stays as it is."""
    parts = Advice(advice).parts

    def spelled(part: str | Command) -> str:
        if isinstance(part, str):
            return part
        if _needs_a_value(part, arguments):
            return part.hint
        line = command(part.name, model, arguments, *(word for word in part.arguments if word != "--source"))
        return line if part is parts[-1] else f"`{line}`"

    return "".join(map(spelled, parts))


def with_whole_commands(report: Report, model: str, arguments: Namespace) -> Report:
    findings = (replace(finding, cure=completed(finding.cure, model, arguments)) for finding in report.findings)
    return replace(report, findings=tuple(findings))


def in_a_failure(error: EndmarkError, arguments: Namespace) -> EndmarkError:
    model = vars(arguments).get("model")
    models = [model] if isinstance(model, str) else model or []
    if len(models) == 1 and not options.is_folder(models[0]):
        return EndmarkError(completed(error.message, models[0], arguments))
    return error


def as_an_argument(name: str) -> str:
    return f"./{name}" if name.startswith("-") else redacted(name)


def _needs_a_value(command: Command, arguments: Namespace) -> bool:
    """Whether the user must supply something, so that the command can only be shown as a hint."""
    has_placeholder = any(word.rpartition("=")[2].isupper() for word in command.arguments)
    needs_source = not {"--source", "source"}.isdisjoint(command.arguments)
    return has_placeholder or (needs_source and not vars(arguments).get("source"))


def _is_a_source(model: str) -> bool:
    is_repository = is_hub_name(model) and ":" not in model and not model.lower().endswith(".gguf")
    return options.is_folder(model) or is_repository or model.endswith(SOURCE_BESIDE_GGUFS)


def _output(usual: str, model: str, arguments: Namespace) -> str:
    """A name that no file has, and that this run has advised for no other model."""
    owners: dict[str, str] = vars(arguments).setdefault("advised_outputs", {})
    stem, dot, suffix = usual.partition(".")
    names = (f"{stem}-{number}{dot}{suffix}" if number > 1 else usual for number in count(1))
    name = next(name for name in names if owners.get(name, model) == model and not os.path.lexists(name))
    owners[name] = model
    return name
