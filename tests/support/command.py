"""Runs the command line as a user would."""

import gc
import importlib.util
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import pytest

from endmark.cli import main

ENDMARK = [sys.executable, "-m", "endmark"]
_TIMEOUT_SECONDS = 600


def run(*arguments, env=None, cwd=None, **options):
    """In a fork of this process where that proves the same, as starting Python costs many times what a command does.

    A fork sees what the test has patched, unless the tests have imported torch. Any of `subprocess.run`'s further
    options asks for a new process.
    """
    words, env = list(map(str, arguments)), env or {}
    if not options and _can_fork(env) and "serve" not in words:
        if "torch" in sys.modules:  # Its pools of native threads do not survive a fork.
            return _with_idle_torch().submit(_run_elsewhere, words, os.environ | env, cwd or Path.cwd()).result()
        if {"verify", "--verify"}.isdisjoint(words):
            return _run_forked(words, env, cwd)
    return run_anew(*words, env=env, cwd=cwd, **options)


def run_anew(*arguments, env=None, **options):
    """In a new interpreter, for tests of the process itself: its start, its imports or its exit."""
    environment = os.environ | {"PYTHONUTF8": "1"} | (env or {})
    command = [*ENDMARK, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=environment, timeout=_TIMEOUT_SECONDS, **options
    )


def run_json(*arguments, **options):
    result = run(*arguments, "--format", "json", **options)
    assert result.returncode in (0, 1), result.stderr
    return json.loads(result.stdout)


def checks(*arguments, **options):
    """Those of `verify` or `probe`, by name."""
    return {check["name"]: check for check in run_json(*arguments, **options)["checks"]}


def failed(found):
    return {name for name, check in found.items() if check["status"] == "fail"}


def assert_refused(result, cause):
    assert result.returncode == 2, result.stdout + result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr


def require_program(name):
    """In CI a missing program fails the test."""
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")


def _can_fork(env):
    return sys.platform == "linux" and not any(name.startswith("PYTHON") for name in env)


@cache
def _with_idle_torch():
    """A process to fork, which has spent the ten seconds that importing transformers takes, and has run nothing."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_transformers)


def _import_transformers():
    for module in "endmark.backends.reference_model", "sentence_transformers":
        importlib.import_module(module)


def _run_elsewhere(words, environment, cwd):
    os.environ.clear()
    os.environ.update(environment)
    return _run_forked(words, {}, cwd)


def _run_forked(words, env, cwd):
    _import_ahead(words, env)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as out, tempfile.TemporaryFile("w+", encoding="utf-8") as err:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Loopback servers are threads.
            child = os.fork()
        if child == 0:
            _be_the_command(words, env, cwd, out, err)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(words, status, out.read(), err.read())


def _import_ahead(words, env):
    """Once here, and not again in every fork."""
    if words and words[0].isalpha() and importlib.util.find_spec(command := f"endmark.cli.{words[0]}"):
        for module in command, "endmark.formats.hf.source", "endmark.formats.template.dialect":
            importlib.import_module(module)
    if "HF_ENDPOINT" in env:
        _import_the_hubs_client()


@cache
def _import_the_hubs_client():
    import httpx
    from huggingface_hub import close_session, get_session, hf_api  # noqa: F401

    # A first client imports its transport.
    httpx.Client().close()
    get_session()
    close_session()


def _be_the_command(words, env, cwd, out, err):
    status = 1
    try:
        gc.freeze()  # Collecting the parent's objects would copy all its pages.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits none.
        signal.alarm(_TIMEOUT_SECONDS)
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        sys.stdout = os.fdopen(1, "w", encoding="utf-8")
        sys.stderr = os.fdopen(2, "w", encoding="utf-8", errors="backslashreplace", buffering=1)
        sys.argv = ["endmark", *words]
        os.environ.update(env)
        os.chdir(cwd or ".")
        _reread_the_hubs_settings()
        main()
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _reread_the_hubs_settings():
    """The hub's client reads the environment when it is imported."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        importlib.reload(constants)
    if hf_api := sys.modules.get("huggingface_hub.hf_api"):
        hf_api.api.endpoint = constants.ENDPOINT
