"""The process of an engine that endmark starts. It listens on loopback and requires a random API key."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from endmark.backends.settings import LOOPBACK

CHILD = (sys.executable, "-P", str(Path(__file__).with_name("child.py")))


class EngineProcess:
    def __init__(self, job: Callable[[int, str], dict[str, Any]]) -> None:
        """`job` takes a port and an API key, and returns the input for `child.py`."""
        self._job = job
        self._child: subprocess.Popen[bytes] | None = None
        self._log: deque[bytes] = deque(maxlen=200)
        self._reader: threading.Thread | None = None
        self.key = secrets.token_hex(16)
        self.url = ""

    def start(self) -> None:
        self.stop()
        with socket.create_server((LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        job = self._job(port, self.key)
        self._log.clear()
        # A session of its own keeps Ctrl-C from reaching the engine while requests drain.
        self._child = child = subprocess.Popen(
            CHILD,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | job.get("environment", {}) | {"GGML_NO_BACKTRACE": "1"},
            start_new_session=True,
            bufsize=0,
        )
        assert child.stdin is not None
        child.stdin.write(json.dumps(job).encode() + b"\n")
        self._reader = threading.Thread(target=self._keep_log, args=(child,), daemon=True)
        self._reader.start()

    def _keep_log(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout is not None
        with child.stdout:
            while printed := child.stdout.read(1 << 14):
                self._log.append(printed)

    @property
    def is_alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def last_error(self) -> str:
        if self._reader:
            self._reader.join(1)
        lines = b"".join(list(self._log)).decode(errors="replace").strip().splitlines()
        telling = [line for line in lines if re.search(r"error|GGML_ASSERT|failed|invalid", line, re.IGNORECASE)]
        return next(iter(telling or lines[-1:]), "it printed nothing").strip()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is None or child.stdin is None:
            return
        child.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(2)
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.wait()
