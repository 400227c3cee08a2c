"""Gives the command line's flags to the commands that it advises."""

from argparse import Namespace

from endmark.api.commands import Commands, flags_of
from endmark.cli import options
from endmark.errors import EndmarkError


def commands(arguments: Namespace) -> Commands:
    """The same object throughout a run, so that no two models are advised the same output."""
    given = vars(arguments)
    if "advised_commands" not in given:
        settings = {key: value for key, _, value in (each.partition("=") for each in given.get("set", ()))}
        engines = given.get("engine") or ()
        flags = flags_of(
            given.get("source"),
            given.get("revision"),
            [engines] if isinstance(engines, str) else engines,
            settings,
            given.get("template"),
            given.get("other"),
            given.get("lenient", False),
        )
        arguments.advised_commands = Commands(flags)
    advised: Commands = arguments.advised_commands
    return advised


def in_a_failure(error: EndmarkError, arguments: Namespace) -> EndmarkError:
    model = vars(arguments).get("model")
    models = [model] if isinstance(model, str) else model or []
    if len(models) == 1 and not options.is_folder(models[0]):
        return EndmarkError(commands(arguments).completed(error.message, models[0]))
    return error
