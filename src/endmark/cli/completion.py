"""Print a script that completes endmark's commands in a shell."""

from argparse import ArgumentParser, Namespace

import shtab

from endmark.cli.app import whole_parser


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run(arguments: Namespace) -> int:
    parser = whole_parser(completing_files=shtab.FILE)
    print(shtab.complete(parser, arguments.shell))
    return 0
