"""Puts the commands together, and turns failures into one line and an exit status."""

import io
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer, echo

from endmark.cli import models
from endmark.cli.output import print_failure
from endmark.errors import EndmarkError

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (models.show, models.check, models.fix):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        echo(f"endmark {version('endmark')}")
        raise Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make GGUF models start and end on the right tokens, in any engine."""


def main() -> None:
    # Token names are not all in every console's code page.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwinding, unlike the default of dying at once, removes a half-written file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="endmark")
    except EndmarkError as error:
        print_failure(error)
        sys.exit(2)
