"""Runs the command line as a user would."""

import json
import os
import subprocess
import sys

ENDMARK = [sys.executable, "-m", "endmark"]


def run(*arguments, env=None, **options):
    environment = os.environ | {"PYTHONUTF8": "1"} | (env or {})
    command = [*ENDMARK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=600, **options)


def run_json(*arguments, **options):
    result = run(*arguments, "--format", "json", **options)
    assert result.returncode in (0, 1), result.stderr
    return json.loads(result.stdout)


def assert_refused(result, cause):
    assert result.returncode == 2, result.stdout + result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert cause in result.stderr
