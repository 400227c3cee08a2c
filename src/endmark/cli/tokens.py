"""Show the token ids that a real engine gives for a text or a chat, next to the source model's."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endmark.cli import options
from endmark.cli.engine_options import add_engine_options, engine_options, needing_extra
from endmark.cli.output import print_json, print_lines
from endmark.cli.report import documents, terminal
from endmark.colours import style
from endmark.errors import UsageError, reason
from endmark.locate.loader import load_one
from endmark.text import counted

if TYPE_CHECKING:
    from endmark.proof.tokens import TokenComparison

MAX_INPUT_BYTES = 4 << 20
# Longer sequences are not realigned after their first difference, because that takes quadratic time.
_MOST_ALIGNED = 5000


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "text", metavar="TEXT", nargs="?", help="tokenized as a completion prompt or an embedding input would be"
    )
    help_text = "JSON: a list of messages, or a chat request with `messages` and `tools`; - for standard input"
    parser.add_argument("--chat", metavar="FILE", help=help_text)
    options.add_format(parser)
    add_engine_options(parser)


def run(arguments: Namespace) -> int:
    if (arguments.text is None) == (arguments.chat is None):
        raise UsageError("give either TEXT or --chat FILE")
    prompt = arguments.text if arguments.chat is None else _read_chat(arguments.chat)
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise UsageError("the text is not valid Unicode") from error
    with needing_extra("serve"):
        import asyncio

        from endmark.proof.tokens import tokens

    model = load_one(arguments.model, **options.evidence(arguments))
    found = asyncio.run(tokens(model, engine_options(arguments), prompt))
    if arguments.format == "json":
        pieces = {str(token): piece for token, piece in found.pieces.items()}
        print_json({"schema": documents.SCHEMA, "engine": found.engine, "source": found.source, "pieces": pieces})
    else:
        print_lines(_lines(found))
    return int(found.first_difference is not None)


def _read_chat(name: str) -> dict[str, Any]:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as stream:
            content = stream.read(MAX_INPUT_BYTES + 1)
        if len(content) > MAX_INPUT_BYTES:
            raise UsageError(f"{name} exceeds the limit of {MAX_INPUT_BYTES >> 20} MiB")
        document = json.loads(content)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {reason(error)}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from error
    body = document if isinstance(document, dict) else {"messages": document}
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise UsageError(f'{name} must contain a list of messages, or an object with such a list as "messages"')
    if not isinstance(body.get("chat_template_kwargs") or {}, dict):
        raise UsageError(f"{name}: chat_template_kwargs must be an object")
    return body


def _lines(found: "TokenComparison") -> Iterator[str]:
    def cells(token: int | None) -> tuple[str, str]:
        return ("", "") if token is None else (str(token), f'"{found.pieces[token]}"')

    if found.source is None:
        yield from terminal.table([("engine", ""), *map(cells, found.engine)])
        yield f"{counted(len(found.engine), 'token')}; pass --source to compare them with the source model's"
        return
    rows = [(mark, *cells(ours), *cells(theirs)) for mark, ours, theirs in _aligned(found.engine, found.source)]
    yield from terminal.table([("", "engine", "", "source", ""), *rows])
    if found.first_difference is None:
        yield f"{style('the same', 'green', 'bold')}: {counted(len(found.engine), 'token')}"
    else:
        sizes = f"the engine gives {counted(len(found.engine), 'token')} and the source {len(found.source)}"
        yield f"{style('they differ', 'red', 'bold')} at token {found.first_difference + 1}, marked >: {sizes}"


def _aligned(ours: list[int], theirs: list[int]) -> Iterator[tuple[str, int | None, int | None]]:
    stretches = [(ours, theirs)]
    if max(len(ours), len(theirs)) <= _MOST_ALIGNED:
        opcodes = SequenceMatcher(None, ours, theirs).get_opcodes()
        stretches = [
            (ours[start:end], theirs[other_start:other_end]) for _, start, end, other_start, other_end in opcodes
        ]
    for stretch in stretches:
        yield from (("" if one == other else ">", one, other) for one, other in zip_longest(*stretch))
