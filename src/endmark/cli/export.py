"""Write Hugging Face files that have a GGUF's stop tokens, BOS, EOS and pooling, for vLLM and transformers."""

from argparse import ArgumentParser, Namespace

from endmark.api.commands import as_an_argument
from endmark.api.exporting import export
from endmark.cli import options
from endmark.cli.output import print_lines
from endmark.text import command_line, printable


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser, help_text="a GGUF: a file, org/repo[:QUANT], org/repo/file.gguf or a URL")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument("--force", action="store_true", help="overwrite files in DIR")


def run(arguments: Namespace) -> int:
    paths = export(arguments.model, arguments.output, force=arguments.force, **options.evidence(arguments))
    model, folder = map(as_an_argument, (arguments.model, arguments.output))
    flags = [word for flag in ("--tokenizer", "--hf-config-path") for word in (flag, folder)]
    flags += ["--revision", arguments.revision] if arguments.revision and not arguments.source else []
    command = command_line(["vllm", "serve", model, *flags, "--generation-config", folder])
    print_lines(map(printable, [*(f"Wrote {path}" for path in paths), "", "To use them:", command]))
    return 0
