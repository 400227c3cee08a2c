"""Arguments of the commands that run an engine."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from endmark.backends.settings import ONNX_RUNTIME, EngineOptions
from endmark.cli.output import log_to_standard_error
from endmark.errors import UsageError


def number(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return integer


def add_engine_options(parser: ArgumentParser, upstream: bool = True, serves: bool = False) -> None:
    usual = "a llama-server on PATH, or else the embedded one"
    group = parser.add_argument_group(
        "engine", f"by default ONNX Runtime for a BERT on a CPU; otherwise {usual}" if serves else f"by default {usual}"
    )
    started = ("llama-server", "embedded", ONNX_RUNTIME) if serves else ("llama-server", "embedded")
    group.add_argument("--backend", choices=(*started, "upstream") if upstream else started)
    parser.set_defaults(upstream=None, upstream_model=None, engine_flags=None)
    if upstream:
        help_text = "a running llama-server or vLLM; its key goes in ENDMARK_UPSTREAM_KEY"
        group.add_argument("--upstream", metavar="URL", help=help_text)
        group.add_argument(
            "--upstream-model", metavar="NAME", help="the upstream's name for this model, if it serves several"
        )
    group.add_argument("-c", "--ctx-size", metavar="N", type=number(8), help="the context size, in tokens")
    group.add_argument("-t", "--threads", metavar="N", type=number(1, 4096), help="the number of CPU threads")
    group.add_argument("-np", "--parallel", metavar="N", type=number(1, 256), help="how many inputs run at once")
    group.add_argument(
        "-ngl", "--gpu-layers", "--n-gpu-layers", metavar="N", type=number(-1), help="0 keeps to the CPU"
    )
    group.add_argument("--mmproj", metavar="FILE", help="a multimodal projector, for image input")


def engine_options(arguments: Namespace) -> EngineOptions:
    return EngineOptions(
        backend=arguments.backend,
        upstream=arguments.upstream,
        upstream_model=arguments.upstream_model,
        upstream_key=os.environ.get("ENDMARK_UPSTREAM_KEY"),
        context=arguments.ctx_size,
        threads=arguments.threads,
        slots=arguments.parallel,
        gpu_layers=arguments.gpu_layers,
        mmproj=arguments.mmproj,
        flags=tuple(arguments.engine_flags or ()),
    )


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into advice to install the extra. Also sends the log to standard error."""
    log_to_standard_error()
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{error.name} is not installed; in endmark\'s folder, run: pip install ".[{extra}]"'
        ) from error
