"""Find where an engine will give a model other tokens than in training, or not stop where it should."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from endmark.api.checking import check, check_all
from endmark.api.reports import Report, with_whole_commands
from endmark.checks.findings import SEVERITIES, Skipped
from endmark.cli import advice, options
from endmark.cli.output import print_failure, print_json, print_lines, progress_bar
from endmark.cli.report import documents, terminal
from endmark.errors import EndmarkError, UsageError


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser, many=True)
    options.add_engines(parser)
    options.add_format(parser, "sarif", "github")
    parser.add_argument("--data", metavar="FILE", help="also check training data: a JSONL, JSON or Parquet file")
    parser.add_argument("--max-length", metavar="N", type=int, help="the tokens to which the trainer truncates a row")
    parser.add_argument(
        "--installed",
        action="store_true",
        help="also check every model in the hub, llama.cpp, LM Studio and Ollama caches",
    )
    parser.add_argument(
        "--fail-on", choices=(*SEVERITIES, "never"), default="error", help="the least severity that exits with 1"
    )
    parser.add_argument(
        "--ignore", metavar="RULE", action="append", default=[], help="leave a rule out; may be repeated"
    )


def run(arguments: Namespace) -> int:
    if not arguments.model and not arguments.installed:
        raise UsageError("name a MODEL, or pass --installed; see endmark check --help")
    ignored = set(map(options.rule_id, arguments.ignore))
    reports = _reports(arguments)
    reports = [_without(ignored, report) for report in reports]
    findings = [finding for report in reports for finding in report.findings]
    failures = [EndmarkError(finding.evidence) for finding in findings if finding.rule == "unreadable"]
    # An upload step in CI needs its document even then.
    is_one_file = len(reports) == len(arguments.model) == 1 and not options.is_folder(arguments.model[0])
    if failures and is_one_file and arguments.format in ("text", "json"):
        raise failures[0]
    _print(reports, arguments)
    for failure in failures:
        print_failure(failure)
    failing = () if arguments.fail_on == "never" else SEVERITIES[: SEVERITIES.index(arguments.fail_on) + 1]
    return 2 if failures else int(any(finding.severity in failing for finding in findings))


def _reports(arguments: Namespace) -> list[Report]:
    settings = {"engines": arguments.engine, **options.evidence(arguments)}
    if arguments.data is None and arguments.max_length is None:
        with progress_bar("Checking", in_bytes=False) as progress:
            return check_all(arguments.model, installed=arguments.installed, progress=progress, **settings)
    if arguments.installed or len(arguments.model) != 1:
        raise UsageError("--data is checked against one model, so name one")
    return [check(arguments.model[0], data=arguments.data, max_length=arguments.max_length, **settings)]


def _without(rules: set[str], report: Report) -> Report:
    unread = [Skipped("all", finding.evidence) for finding in report.findings if finding.rule in rules & {"unreadable"}]
    findings = tuple(finding for finding in report.findings if finding.rule not in rules)
    return replace(report, findings=findings, skipped=(*report.skipped, *unread))


def _print(reports: list[Report], arguments: Namespace) -> None:
    commands = advice.commands(arguments)
    if arguments.format == "text":
        print_lines(terminal.check_lines(reports, commands))
        return
    reports = [with_whole_commands(report, commands) for report in reports]
    if arguments.format == "json":
        print_json(documents.check_document(reports))
    else:
        from importlib.metadata import version

        from endmark.cli.report import ci

        if arguments.format == "sarif":
            print_json(ci.sarif_document(reports, version("endmark")))
        else:
            print_lines(ci.github_lines(reports))
