"""Run models unchanged in a real engine, and check their special tokens, stopping and results."""

from argparse import ArgumentParser, Namespace
from typing import NamedTuple

from endmark.advice import Advice
from endmark.cli import advice, options
from endmark.cli.engine_options import add_engine_options, engine_options, needing_extra
from endmark.cli.output import print_json, print_lines
from endmark.cli.report import documents, terminal
from endmark.errors import EndmarkError, UsageError
from endmark.locate.loader import load_one
from endmark.locate.names import redacted
from endmark.text import printable


class OutcomeRow(NamedTuple):
    """An `Outcome` as it is printed, with its commands ready to paste."""

    name: str
    status: str
    detail: str


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser, many=True)
    options.add_format(parser)
    add_engine_options(parser)


def run(arguments: Namespace) -> int:
    if not arguments.model:
        raise UsageError("name a MODEL; see endmark verify --help")
    if len(arguments.model) == 1:
        return report(outcomes_of(arguments.model[0], arguments), arguments)
    if arguments.upstream:
        raise UsageError("--upstream serves one model, so name one")
    results, statuses = [], []
    for model in arguments.model:
        try:
            outcomes = outcomes_of(model, arguments)
            statuses.append(_status(outcomes))
        except EndmarkError as error:
            outcomes = [OutcomeRow("reads", "fail", advice.commands(arguments).completed(error.message, model))]
            statuses.append(2)
        results.append((redacted(model), outcomes))
        if arguments.format == "text":
            print_lines([printable(redacted(model)), *_table(outcomes), ""])
    if arguments.format == "json":
        print_json(documents.outcomes_of_many_document(results))
    return max(statuses)


def outcomes_of(model: str, arguments: Namespace) -> list[OutcomeRow]:
    with needing_extra("serve"):
        import asyncio

        from endmark.proof.verify import verify

    outcomes = asyncio.run(verify(load_one(model, **options.evidence(arguments)), engine_options(arguments)))
    return [
        OutcomeRow(
            name, status, advice.commands(arguments).completed(detail, model) if isinstance(detail, Advice) else detail
        )
        for name, status, detail in outcomes
    ]


def report(outcomes: list[OutcomeRow], arguments: Namespace) -> int:
    if arguments.format == "json":
        print_json(documents.outcomes_document(outcomes))
    else:
        print_lines(_table(outcomes))
    return _status(outcomes)


def _table(outcomes: list[OutcomeRow]) -> list[str]:
    return list(terminal.table([("check", "status", "detail"), *outcomes]))


def _status(outcomes: list[OutcomeRow]) -> int:
    return int(any(outcome.status == "fail" for outcome in outcomes))
