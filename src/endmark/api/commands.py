"""Makes the commands in a piece of advice ready to paste, with the user's model and flags."""

import os
from collections.abc import Iterable, Mapping
from itertools import count

from endmark.advice import Advice, Command
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS
from endmark.locate.names import is_hub_name, redacted
from endmark.text import command_line

Flags = tuple[tuple[str, ...], ...]
"""The options that say how the user sees a model, each with its value."""

_EVIDENCE = ("--source", "--revision", "--set")
# The user's own flags that each command must repeat, to see the model the same way.
_REPEATED = {
    "check": (*_EVIDENCE, "--engine"),
    "fix": (*_EVIDENCE, "--engine", "--template", "--from", "--lenient"),
    "serve": (*_EVIDENCE, "--template", "--lenient"),
    "verify": _EVIDENCE,
    "export": _EVIDENCE,
    "undo": (),
}


def flags_of(
    source: str | os.PathLike[str] | None,
    revision: str | None,
    engines: Iterable[str],
    overrides: Mapping[str, object] | None,
    template: str | os.PathLike[str] | None = None,
    from_model: str | os.PathLike[str] | None = None,
    lenient: bool = False,
) -> Flags:
    """The flags that mean the same as the arguments of a function in the API."""
    settings = (
        f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in (overrides or {}).items()
    )
    values = [("--source", source), ("--revision", revision), *(("--engine", each) for each in engines)]
    values += [*(("--set", each) for each in settings), ("--template", template), ("--from", from_model)]
    return (*([("--lenient",)] if lenient else []), *((flag, os.fspath(value)) for flag, value in values if value))


class Commands:
    """The commands that one run advises."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._model_by_output: dict[str, str] = {}

    def command(self, name: str, model: str, *further: str) -> str:
        """`further` outranks what the user gave."""
        settings = {word.partition("=")[0] for word in further}
        words = ["endmark", name, as_an_argument(model)]
        for flag, *value in self._flags:
            is_outranked = value[0].partition("=")[0] in settings if flag == "--set" else flag in further
            if flag in _REPEATED[name] and not is_outranked:
                words += [flag, *value]
        words += further
        if name == "export":
            words += ["-o", self._output("contract", model)]
        elif name == "fix" and "--in-place" not in further:
            words += ["-o", self._output("fixed" if _is_a_source(model) else "fixed.gguf", model)]
        return command_line(words)

    def completed(self, advice: str, model: str) -> str:
        """A plain string has no commands, and stays as it is."""
        parts = Advice(advice).parts

        def spelled(part: str | Command) -> str:
            if isinstance(part, str):
                return part
            if self._needs_a_value(part):
                return part.hint
            line = self.command(part.name, model, *(word for word in part.arguments if word != "--source"))
            return line if part is parts[-1] else f"`{line}`"

        return "".join(map(spelled, parts))

    def _needs_a_value(self, command: Command) -> bool:
        """Whether the user must supply something, so that the command can only be shown as a hint."""
        has_placeholder = any(word.rpartition("=")[2].isupper() for word in command.arguments)
        needs_source = not {"--source", "source"}.isdisjoint(command.arguments)
        return has_placeholder or (needs_source and all(flag != "--source" for flag, *_ in self._flags))

    def _output(self, usual: str, model: str) -> str:
        """A name that no file has, and that this run has advised for no other model."""
        owners, (stem, dot, suffix) = self._model_by_output, usual.partition(".")
        names = (f"{stem}-{number}{dot}{suffix}" if number > 1 else usual for number in count(1))
        name = next(name for name in names if owners.get(name, model) == model and not os.path.lexists(name))
        owners[name] = model
        return name


def as_an_argument(name: str) -> str:
    return f"./{name}" if name.startswith("-") else redacted(name)


def _is_a_source(model: str) -> bool:
    is_repository = is_hub_name(model) and ":" not in model and not model.lower().endswith(".gguf")
    return os.path.isdir(model) or is_repository or model.endswith(SOURCE_BESIDE_GGUFS)  # noqa: PTH112 - is_dir can raise.
