"""Run models unchanged in a real engine, and check their special tokens, stopping and results."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from endmark.advice import Advice
from endmark.checks.resolve import resolve
from endmark.cli import advice, options
from endmark.cli.engine_options import add_engine_options, engine_options, needing_extra, number
from endmark.cli.output import print_json, print_lines
from endmark.cli.report import documents, terminal
from endmark.colours import style
from endmark.errors import EndmarkError, UsageError
from endmark.locate.loader import load_one
from endmark.locate.names import redacted
from endmark.proof.outcome import Outcome
from endmark.text import counted, excerpt, printable

_SHOWN_CHARACTERS = 400


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser, many=True)
    options.add_format(parser)
    add_max_tokens(parser)
    add_engine_options(parser)


def add_max_tokens(parser: ArgumentParser) -> None:
    help_text = "the most tokens to generate for each answer; fewer shorten the run"
    parser.add_argument("--max-tokens", metavar="N", type=number(1, 1 << 16), help=help_text)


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
            outcomes = [Outcome("reads", "fail", advice.commands(arguments).completed(error.message, model))]
            statuses.append(2)
        results.append((redacted(model), outcomes))
        if arguments.format == "text":
            print_lines([printable(redacted(model)), *_table(outcomes), ""])
    if arguments.format == "json":
        print_json(documents.outcomes_of_many_document(results))
    return max(statuses)


def outcomes_of(model: str, arguments: Namespace) -> list[Outcome]:
    import asyncio

    located, settings = load_one(model, **options.evidence(arguments)), engine_options(arguments)
    is_for_transformers = located.loaded.is_hf_folder and not (settings.backend or settings.upstream)
    if is_for_transformers and (resolved := resolve(located.loaded)).generates:
        with needing_extra("transformers"):
            from endmark.proof.verify_folder import verify_folder

            outcomes = asyncio.run(verify_folder(resolved, settings.threads, arguments.max_tokens))
    else:
        with needing_extra("serve"):
            from endmark.proof.verify import verify

        outcomes = asyncio.run(verify(located, settings, arguments.max_tokens))
    commands = advice.commands(arguments)
    return [
        each._replace(detail=commands.completed(each.detail, model)) if isinstance(each.detail, Advice) else each
        for each in outcomes
    ]


def report(outcomes: list[Outcome], arguments: Namespace, lines: Iterable[str] = ()) -> int:
    if arguments.format == "json":
        print_json(documents.outcomes_document(outcomes))
    else:
        print_lines(lines or _table(outcomes))
    return _status(outcomes)


def _table(outcomes: list[Outcome]) -> list[str]:
    rows = [(each.name, each.status, each.detail) for each in outcomes]
    return [*terminal.table([("check", "status", "detail"), *rows]), *answer_lines(outcomes)]


def answer_lines(outcomes: list[Outcome]) -> Iterator[str]:
    for answer in (answer for each in outcomes for answer in each.answers):
        ending = "ends" if answer.has_ended else "has not ended"
        yield from ["", f"> {answer.question}", f"  {excerpt(answer.text, _SHOWN_CHARACTERS)}"]
        yield style(f"  ({ending} after {counted(len(answer.tokens), 'token')})", "dim")


def _status(outcomes: list[Outcome]) -> int:
    return int(any(outcome.status == "fail" for outcome in outcomes))
