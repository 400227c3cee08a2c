"""Restore a file or a source folder to what it was before its first repair in place."""

from argparse import ArgumentParser, Namespace

from endmark.api.fixing import undo_found, undoable
from endmark.cli.output import print_failure, print_lines, progress_bar
from endmark.errors import EndmarkError
from endmark.text import printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a GGUF file, a folder of them, or a source folder")


def run(arguments: Namespace) -> int:
    status = 0
    for found in undoable(arguments.model):
        try:
            with progress_bar("Writing") as progress:
                undo_found(found, progress)
            print_lines([f"Restored {printable(found.name)}"])
        except EndmarkError as error:
            print_failure(error)
            status = 2
    return status
