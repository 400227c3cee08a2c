"""Serve the OpenAI and llama-server APIs with the right special tokens, without changing the file."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial

from endmark.backends.flags import number_in
from endmark.cli import options
from endmark.cli.engine_options import add_engine_options, engine_options, needing_extra, number
from endmark.errors import UsageError
from endmark.locate.fix_options import FixOptions
from endmark.locate.loader import load_one


def _origin(text: str) -> str:
    """Normalizes an origin to the form in which a browser sends it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|https?://[^/\s*,]+", origin):
        raise ArgumentTypeError("must be like https://chat.example.com, with no path")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--host", metavar="H", default="127.0.0.1", help="127.0.0.1 by default")
    parser.add_argument("--port", metavar="P", type=number(0, 65535), default=8080, help="8080 by default")
    parser.add_argument(
        "--api-key", metavar="K", help="required for all but /health and the chat page's files; or set ENDMARK_API_KEY"
    )
    parser.add_argument(
        "--allow-origin",
        metavar="URL",
        type=_origin,
        action="append",
        default=[],
        help="a web origin whose pages may use the server (CORS), or *; may be repeated",
    )
    parser.add_argument(
        "--ignore-eos", action="store_true", help="ban every stop token unless a request sets ignore_eos to false"
    )
    parser.add_argument(
        "--truncate", action="store_true", help="truncate inputs that exceed the context, instead of returning a 400"
    )
    parser.add_argument(
        "--query-prompt", metavar="TEXT", help="the prompt to put before embedding inputs whose input_type is query"
    )
    parser.add_argument("--document-prompt", metavar="TEXT", help="the same for inputs whose input_type is document")
    parser.add_argument(
        "--parse-special", action="store_true", help="parse special tokens in clients' text instead of escaping them"
    )
    parser.add_argument(
        "--queue",
        metavar="N",
        type=number(1),
        default=256,
        help="the maximum number of running and waiting requests; 256 by default",
    )
    options.add_template(parser)
    parser.add_argument("--force", action="store_true", help=options.FORCE_HELP)
    add_engine_options(parser, serves=True)
    flags = parser.add_argument(
        "engine_flags", metavar="ENGINE-FLAGS", nargs="+", help="optional, after --: flags to pass to llama-server"
    )
    # With nargs="*", argparse would settle on none as soon as it has seen the model.
    flags.required = False
    parser.usage = "%(prog)s MODEL [options] [-- ENGINE-FLAGS]"


def run(arguments: Namespace) -> int:
    with needing_extra("serve"):
        from endmark.serve.http.guard import Access
        from endmark.serve.http.run import serve
        from endmark.serve.repairing import loses_messages
        from endmark.serve.served_model import Policy

    if arguments.api_key == "":
        raise UsageError("--api-key is empty, which would leave the server unprotected")
    load = partial(load_one, arguments.model, **options.evidence(arguments))
    model = load(fix_options=(wanted := FixOptions(arguments.template, arguments.lenient, force=arguments.force)))
    if not (arguments.lenient or arguments.upstream) and loses_messages(model):
        model = load(fix_options=wanted._replace(lenient=True))
    engine = engine_options(arguments)
    policy = Policy(
        ignore_eos=arguments.ignore_eos,
        truncate=arguments.truncate,
        parse_special=arguments.parse_special,
        sse_ping_interval=number_in(engine.flags, "--sse-ping-interval"),
        query_prompt=arguments.query_prompt,
        document_prompt=arguments.document_prompt,
    )
    api_key = arguments.api_key or os.environ.get("ENDMARK_API_KEY")
    access = Access(api_key=api_key, origins=tuple(arguments.allow_origin), max_requests=arguments.queue)
    serve(model, engine, policy, (arguments.host, arguments.port), access)
    return 0
