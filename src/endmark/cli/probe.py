"""Check whether a running OpenAI-compatible server gives a model its own tokens, results and stops."""

import asyncio
import os
from argparse import ArgumentParser, Namespace

from endmark.cli import options
from endmark.cli.report import terminal
from endmark.cli.verify import report
from endmark.errors import UsageError
from endmark.locate.loader import load_one


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's address, with or without /v1")
    parser.add_argument(
        "--model", metavar="MODEL", help="the model that the server runs: its source folder or hub name, or its GGUF"
    )
    parser.add_argument("--name", help="the server's name for that model; by default the first that it lists")
    parser.add_argument("--api-key", metavar="K", help="or set ENDMARK_API_KEY")
    options.add_evidence(parser)
    options.add_format(parser)


def run(arguments: Namespace) -> int:
    from endmark.proof.probe import probe

    if not arguments.model and (arguments.source or arguments.set):
        raise UsageError("--source and --set need --model")
    model = load_one(arguments.model, **options.evidence(arguments)) if arguments.model else None
    api_key = arguments.api_key or os.environ.get("ENDMARK_API_KEY")
    name = arguments.name or (arguments.model[7:] if (arguments.model or "").startswith("ollama:") else None)
    outcomes = asyncio.run(probe(arguments.url, model, api_key, name))
    return report(outcomes, arguments, terminal.probe_lines(outcomes))
