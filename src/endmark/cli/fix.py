"""Repair a GGUF's header, or print the edits that would."""

from argparse import ArgumentParser, Namespace

from endmark import api
from endmark.cli import options
from endmark.cli.output import print_lines, progress_bar
from endmark.report import terminal


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_engines(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="write the repaired file here; without it, a dry run")
    parser.add_argument("--force", action="store_true", help="overwrite OUT if it exists")


def run(arguments: Namespace) -> int:
    with progress_bar("Writing") as progress:
        repair = api.fix(
            arguments.model,
            output=arguments.output,
            engines=arguments.engine,
            force=arguments.force,
            progress=progress,
            **options.evidence(arguments),
        )
    print_lines(terminal.repair_lines(repair))
    return 0 if (repair.after if repair.output else repair.before).ok else 1
