"""Show how two models differ in what an engine does with them."""

from argparse import ArgumentParser, Namespace

from endmark.api.diffing import diff_with_skipped
from endmark.cli import options
from endmark.cli.output import print_json, print_lines
from endmark.cli.report import documents, terminal


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=options.MODEL_HELP)
    parser.add_argument("b", metavar="B", help="the model to compare with A")
    parser.add_argument(
        "--engine",
        metavar="E",
        type=options.engine,
        help="by default llama.cpp; for two folders, vllm, transformers, mlx-lm and sglang",
    )
    options.add_evidence(parser)
    options.add_format(parser)
    parser.epilog = "exit status: 0 no difference; 1 the models differ; 2 the input or the call is unusable"


def run(arguments: Namespace) -> int:
    changes, skipped = diff_with_skipped(arguments.a, arguments.b, arguments.engine, **options.evidence(arguments))
    if arguments.format == "json":
        print_json(documents.diff_document(changes, skipped))
    else:
        print_lines(terminal.change_lines(changes, skipped))
    return 1 if changes else 0
