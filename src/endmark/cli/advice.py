"""Makes the commands that a text advises ready to paste.

Lower layers name a command in backticks, without its model, as they do not know how the user called it.
"""

import os
import re
from argparse import Namespace
from dataclasses import replace
from itertools import count

from endmark.advice import Advice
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
_MENTION = re.compile(rf"`endmark ({'|'.join(_REPEATED)})((?: --[a-z-]+(?: [\w.=@][\w.=@-]*)?)*)`")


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


def completed(text: str | Advice, model: str, arguments: Namespace) -> str:
    text = str(text)

    def whole(mention: re.Match[str]) -> str:
        words = mention[2].split()
        if _needs_the_user(words, arguments):
            return f"`{mention[1]}{mention[2]}`"
        line = command(mention[1], model, arguments, *(word for word in words if word != "--source"))
        return line if mention.end() == len(text) else f"`{line}`"

    return _MENTION.sub(whole, text)


def with_whole_commands(report: Report, model: str, arguments: Namespace) -> Report:
    findings = (replace(finding, cure=completed(finding.cure, model, arguments)) for finding in report.findings)
    return replace(report, findings=tuple(findings))


def in_a_failure(error: EndmarkError, arguments: Namespace) -> EndmarkError:
    model = vars(arguments).get("model")
    models = [model] if isinstance(model, str) else model or []
    if len(models) == 1 and not options.is_folder(models[0]):
        return EndmarkError(completed(str(error), models[0], arguments))
    return error


def as_an_argument(name: str) -> str:
    return f"./{name}" if name.startswith("-") else redacted(name)


def _needs_the_user(words: list[str], arguments: Namespace) -> bool:
    """Whether a value is lacking, so that it can only be shown as a hint."""
    has_placeholder = any(word.rpartition("=")[2].isupper() for word in words)
    lacks_source = ("--source" in words or "source" in words) and not vars(arguments).get("source")
    return has_placeholder or lacks_source or words[-1:] in (["--set"], ["--upstream"])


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
