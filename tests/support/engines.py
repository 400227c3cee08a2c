"""Real engines, installed on first use from conda-forge into a cache outside the repository."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from support.command import ENDMARK

CACHE = Path(os.environ.get("ENDMARK_TEST_CACHE", Path.home() / ".cache" / "endmark-tests"))
BUILDS = ("b9222", "b5649")


def conda_package(folder, spec, program):
    prefix = CACHE / folder
    if not (prefix / "bin" / program).exists():
        subprocess.run(["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", spec], check=True)
    return prefix


def llama_cpp(build="b9222"):
    return conda_package(f"llama.cpp-{build}", f"llama.cpp={build[1:]}=cpu*", "llama-server")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, port, ready="/health", seconds=180, **options):
    """A client for a server on loopback, which is stopped when the block ends."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), **options)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            deadline = time.monotonic() + seconds
            while not _answers(client, ready):
                assert process.poll() is None, f"{command} exited with {process.returncode}"
                assert time.monotonic() < deadline, f"{command} did not come up"
                time.sleep(0.03)
            client.process, client.url = process, f"http://127.0.0.1:{port}"
            yield client
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _answers(client, path):
    try:
        return client.get(path).status_code == 200
    except httpx.TransportError:
        return False


def llama_server(model, *arguments, build="b9222"):
    port = free_port()
    program = llama_cpp(build) / "bin" / "llama-server"
    return running([program, "-m", model, "--host", "127.0.0.1", "--port", port, "-c", 512, *arguments], port)


_NEWEST_SERVER = """
import signal, sys, xllamacpp
settings = xllamacpp.CommonParams()
settings.model.path, settings.port, settings.hostnames = sys.argv[1], int(sys.argv[2]), ["127.0.0.1"]
settings.n_ctx, settings.n_parallel, settings.warmup, settings.cpuparams.n_threads = 512, 1, False, 1
server = xllamacpp.Server(settings)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pause()
"""


def newest_llama_server(model):
    """The one inside xllamacpp, without endmark in front of it."""
    port = free_port()
    return running([sys.executable, "-c", _NEWEST_SERVER, model, port], port)


@cache
def vocabulary_oracle(include, library):
    """Compiles oracle.c against one libllama. The result tells what that library makes of a file."""
    program = CACHE / f"oracle-{library.parent.name}"
    source = Path(__file__).with_name("oracle.c")
    link = [f"-L{library}", f"-Wl,-rpath,{library}", "-Wl,--allow-shlib-undefined", "-lllama"]
    built = program.with_name(f"oracle-{os.getpid()}")  # Another worker may be running the program.
    subprocess.run(["cc", source, f"-I{include}", "-o", built, *link], check=True)
    built.replace(program)

    def ask(path):
        """None if the library refuses the file or aborts."""
        result = subprocess.run([program, path], capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
        return json.loads(result.stdout) if result.returncode == 0 else None

    return ask


@contextmanager
def ollama(home, **settings):
    """A server with a store of its own. The client's `create` takes a name and a Modelfile."""
    program, port = conda_package("ollama", "ollama=0.24.0=cpu*", "ollama") / "bin" / "ollama", free_port()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env = os.environ | own | {"OLLAMA_NO_CLOUD": "1"} | settings
    with running([program, "serve"], port, "/", env=env) as client:
        client.create = lambda name, modelfile: subprocess.run(
            [program, "create", name, "-f", modelfile], env=env, check=True, capture_output=True
        )
        yield client


def engine_choice(engine):
    """The arguments and environment that make endmark start `embedded`, a build of llama-server, or its `default`."""
    if engine == "default":
        return [], {}
    if engine == "embedded":
        return ["--backend", "embedded"], {}
    return ["--backend", "llama-server"], {"PATH": f"{llama_cpp(engine) / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def endmark_server(model, *arguments, engine="embedded", env=None, **options):
    """With `--upstream` among the arguments, no engine is started."""
    port = free_port()
    chosen, variables = ([], {}) if "--upstream" in arguments else engine_choice(engine)
    command = [*ENDMARK, "serve", model, "--port", port, *chosen, *arguments]
    return running(command, port, env=os.environ | variables | (env or {}), **{"stderr": None} | options)
