"""`endmark serve` in a fork of a process that has imported it already, which is most of what a start costs."""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess

import httpx

from endmark.cli import main
from support.engines import engine_choice, free_port

# Not a fork of the tests' own process, as torch's threads do not survive one.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["endmark.cli.serve", "endmark.serve.http.run", "gguf", "httpx", "jinja2.sandbox", "onnx"]
)
_SECONDS = 180


def _be_the_server(words, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 2)
    sys.argv = ["endmark", *words]
    main()


@contextmanager
def _started(model, arguments, engine):
    chosen, variables = ([], {}) if "--upstream" in arguments else engine_choice(engine)
    if "--upstream" not in arguments:
        chosen += ["--threads", 1]  # A second one costs dearly whenever another test wants a core.
    port = free_port()
    words = list(map(str, ["serve", model, "--port", port, *chosen, *arguments]))
    with tempfile.NamedTemporaryFile() as log:
        process = _FORKS.Process(target=_be_the_server, args=(words, os.environ | variables, log.name))
        process.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_SECONDS, trust_env=False) as client:
                client.process, client.url, client.log = process, f"http://127.0.0.1:{port}", Path(log.name).read_text
                deadline = time.monotonic() + _SECONDS
                while process.is_alive() and "endmark: serving" not in client.log():
                    assert time.monotonic() < deadline, client.log()
                    time.sleep(0.02)
                yield client
        finally:
            process.terminate()
            process.join(15)
            process.kill()


@contextmanager
def serving(model, *arguments, engine="embedded"):
    """A client for the server. Its `log()` gives what the server has written to standard error."""
    with _started(model, arguments, engine) as client:
        assert client.process.is_alive(), client.log()
        yield client


def refused(model, *arguments, engine="embedded"):
    """The end of a server that must not start."""
    with _started(model, arguments, engine) as client:
        return CompletedProcess(arguments, client.process.exitcode, "", client.log())
