"""Runs the worker in a child process, because Jinja's sandbox limits neither time nor memory."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from endmark.formats.template import worker

# This is CPU time, so that a busy machine does not make a template look broken.
MAX_SECONDS = 3
MAX_MEMORY_BYTES = 512 << 20
_POLL_SECONDS = 0.02
_TOO_SLOW = "it does not finish in {seconds} seconds"
_CRASHED = "it crashes the renderer"


def run_worker(job: dict[str, Any], further_seconds: int = 0) -> tuple[bytes, str | None]:
    """What the worker printed, and why it did not finish, if it did not."""
    job = job | {"memory": MAX_MEMORY_BYTES, "seconds": MAX_SECONDS + further_seconds}
    printed, cause = _forked(job) if _can_fork() else _spawned(job)
    # The exit status is no guide: it is lost if the host program ignores SIGCHLD or reaps every child itself.
    if printed.endswith(worker.FINISHED.encode()):
        return printed.removesuffix(worker.FINISHED.encode()), None
    return printed, (cause or _CRASHED).format(seconds=job["seconds"])


def _can_fork() -> bool:
    """A fork saves starting Python again, a fifth of a whole check, but is safe only without other threads."""
    return sys.platform == "linux" and len(list(Path("/proc/self/task").glob("*"))) == 1


def _forked(job: dict[str, Any]) -> tuple[bytes, str | None]:
    worker.import_jinja()  # Once here, and not again in the fork for each template.
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, job["seconds"])
            worker.run(job, os.fdopen(writing, "w"))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        printed = pipe.read()
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:
        return printed, f"{_CRASHED}, or {_TOO_SLOW}"
    return printed, _TOO_SLOW if status == -signal.SIGPROF else None


def _spawned(job: dict[str, Any]) -> tuple[bytes, str | None]:
    from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

    folder = str(Path(worker.__file__).parent)
    # A training chat may hold an image, which a template only replaces by a token.
    encoded = json.dumps(job | {"path": list(filter(None, sys.path)), "folder": folder}, default=lambda _: "").encode()
    with Popen([sys.executable, "-I", "-S", worker.__file__], stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as child:
        assert child.stdin is not None
        try:
            # The worker reads the whole job before it runs any of it, so this cannot block for long.
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(encoded)
            child.stdin = None
            while not (overrun := _overrun(child.pid, job["seconds"])):
                with suppress(TimeoutExpired):
                    return child.communicate(timeout=_POLL_SECONDS)[0], None
        finally:
            child.kill()
        return child.communicate()[0], overrun


def _overrun(pid: int, seconds: int) -> str | None:
    """Only Linux enforces a limit on address space, so the parent watches the memory too."""
    import psutil

    with suppress(psutil.Error):
        # On Windows a virtual environment's python is a launcher with the real one as its child.
        processes = [parent := psutil.Process(pid), *(parent.children() if sys.platform == "win32" else ())]
        if any(process.memory_info().rss > MAX_MEMORY_BYTES for process in processes):
            return "it runs out of memory"
        if any(sum(process.cpu_times()[:2]) > seconds for process in processes):
            return _TOO_SLOW
    return None
