"""The commands that read and repair model files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from endmark import api
from endmark.cli import options
from endmark.cli.options import Format
from endmark.cli.output import command_line, print_json, print_lines, progress_bar
from endmark.report import documents, terminal


def show(
    model: options.Model,
    source: options.Source = None,
    settings: options.Settings = None,
    revision: options.Revision = None,
    output_format: options.OutputFormat = Format.TEXT,
) -> None:
    """Print a model's token contract, its evidence, and what each engine will do."""
    description = api.show(model, source=source, overrides=options.overrides(settings), revision=revision)
    if output_format is Format.JSON:
        print_json(documents.show_document(description))
    else:
        print_lines(terminal.description_lines(description))


def check(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="GGUF files or source models.")],
    source: options.Source = None,
    engines: options.Engines = None,
    settings: options.Settings = None,
    revision: options.Revision = None,
    output_format: options.OutputFormat = Format.TEXT,
) -> None:
    """Find where an engine will depart from a model's contract. Exits with 1 on an error."""
    overrides = options.overrides(settings)
    reports = [
        api.check(model, source=source, engines=engines or (), overrides=overrides, revision=revision)
        for model in models
    ]
    if output_format is Format.JSON:
        print_json(documents.check_document(reports))
    else:
        given = {"--source": [source], "--revision": [revision], "--engine": engines, "--set": settings}
        flags = [word for flag, values in given.items() for value in values or () if value for word in (flag, value)]
        for report in reports:
            command = command_line(["endmark", "fix", report.model, *flags, "-o", "fixed.gguf"])
            print_lines(terminal.report_lines(report, command))
    raise Exit(0 if all(report.ok for report in reports) else 1)


def fix(
    model: options.Model,
    source: options.Source = None,
    engines: options.Engines = None,
    settings: options.Settings = None,
    revision: options.Revision = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="OUT", help="Write the result here.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite OUT if it exists.")] = False,
) -> None:
    """Repair a GGUF's header. Without -o it only prints the edits. Exits with 1 if an error remains."""
    with progress_bar("Writing") as progress:
        repair = api.fix(
            model,
            output=output,
            source=source,
            engines=engines or (),
            overrides=options.overrides(settings),
            revision=revision,
            force=force,
            progress=progress,
        )
    print_lines(terminal.repair_lines(repair))
    raise Exit(0 if (repair.after if repair.output else repair.before).ok else 1)
