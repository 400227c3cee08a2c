"""Find where an engine will depart from a model's contract."""

from argparse import ArgumentParser, Namespace

from endmark import api
from endmark.cli import options
from endmark.cli.output import command_line, print_json, print_lines
from endmark.report import documents, terminal


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser, many=True)
    options.add_engines(parser)
    options.add_format(parser)


def run(arguments: Namespace) -> int:
    reports = [api.check(model, engines=arguments.engine, **options.evidence(arguments)) for model in arguments.model]
    if arguments.format == "json":
        print_json(documents.check_document(reports))
    else:
        for report in reports:
            fix = ["endmark", "fix", report.model, *options.repeated_flags(arguments), "-o", "fixed.gguf"]
            print_lines(terminal.report_lines(report, command_line(fix)))
    return 0 if all(report.ok for report in reports) else 1
