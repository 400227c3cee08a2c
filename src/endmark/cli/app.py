"""Puts the commands together, and turns failures into one line and an exit status.

It uses argparse because importing and running typer costs half of what llama.cpp needs to load a vocabulary.
"""

import gc
import io
import os
import signal
import sys
from argparse import ArgumentParser
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from endmark.cli.output import HarmlessStream, log_to_standard_error, print_failure
from endmark.errors import EndmarkError, UsageError, reason

# Each is a module with `configure` and `run`, imported only when it is wanted.
_COMMANDS = (
    "show",
    "check",
    "diff",
    "tokens",
    "fix",
    "undo",
    "serve",
    "verify",
    "probe",
    "export",
    "rules",
    "completion",
)
_STATUSES = "exit status: 0 no error; 1 an error was found or remains; 2 the input or the call is unusable"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def whole_parser(completing_files: object = None) -> ArgumentParser:
    from importlib.metadata import version

    description = "Make a model get the tokens it was trained on and stop where it should, in any engine."
    parser = _Parser(prog="endmark", description=description, epilog=_STATUSES, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"endmark {version('endmark')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = import_module(f"endmark.cli.{name}")
        module.configure(command := commands.add_parser(name, help=module.__doc__))
        for action in command._actions:
            if action.metavar in ("MODEL", "A", "B", "FILE", "OTHER", "S", "OUT", "DIR"):
                vars(action)["complete"] = completing_files
    return parser


def _run(words: list[str]) -> int:
    if not words or words[0] not in _COMMANDS:
        whole_parser().parse_args(words or ["--help"])
        raise UsageError("the command must come first; see endmark --help")
    if words[0] != "serve":
        # The rest end soon and leave few cycles, and each early collection would walk a whole vocabulary.
        gc.set_threshold(200_000)
    if words[0] not in ("check", "fix"):  # What the log says of a source, those say as a finding.
        log_to_standard_error()
    module = import_module(f"endmark.cli.{words[0]}")
    parser = _Parser(prog=f"endmark {words[0]}", description=module.__doc__, epilog=_STATUSES, allow_abbrev=False)
    module.configure(parser)
    parse = parser.parse_args if "--" in words else parser.parse_intermixed_args
    arguments = parse(words[1:])
    try:
        status: int = module.run(arguments)
    except EndmarkError as error:
        from endmark.cli.advice import in_a_failure

        raise in_a_failure(error, arguments) from None
    sys.stdout.flush()
    return status


class _Signalled(SystemExit):
    def __init__(self, number: int) -> None:
        self.status = 128 + number
        super().__init__(self.status)


def _unwind_on_signals() -> None:
    """Unwinding, unlike the default of dying at once, removes a half-written file."""

    def unwind(number: int, _: object) -> None:
        if sys.platform != "win32":
            # A closing terminal and its shell each send one, and the second must not cut the cleaning short.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise _Signalled(number)

    signal.signal(signal.SIGTERM, unwind)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, unwind)


def _say_what_is_left(interruption: BaseException) -> None:
    """Whoever was writing has added a note on the state of its file."""
    notes = getattr(interruption, "__notes__", [])
    if not notes and sys.argv[1:2] in (["fix"], ["undo"]):
        notes = ["no file was being written"]
    with suppress(OSError):  # The terminal may be gone.
        for note in notes:
            print_failure(EndmarkError(f"interrupted: {note}"))


def main() -> None:
    # Token names are not all in every console's code page.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stderr = HarmlessStream(sys.stderr)
    _unwind_on_signals()
    try:
        status = _run(sys.argv[1:])
    except EndmarkError as error:
        print_failure(error)
        status = 2
    except (KeyboardInterrupt, _Signalled) as interruption:
        status = interruption.status if isinstance(interruption, _Signalled) else 130
        _say_what_is_left(interruption)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        status = 141 if isinstance(error, BrokenPipeError) else 2
        if status == 2:
            print_failure(EndmarkError(f"{error.filename or 'cannot write the output'}: {reason(error)}"))
    gc.freeze()  # Collecting at exit would be a tenth of a whole check.
    sys.exit(status)
