"""The mlx-lm profile and its fixes, against the real library."""

import re
import subprocess

import pytest

import endmark
from support.engines import CACHE
from support.real_models import FOLDER_FAULTS, never_stopping_folder

LIMIT, WHOLE_ANSWER = 12, 8
CHOSEN = {"engines": ["mlx-lm"]}


def tokens_generated(folder, *flags):
    command = [CACHE / "mlx" / "bin" / "python", "-m", "mlx_lm", "generate", "--model", folder, "-m", str(LIMIT)]
    printed = subprocess.check_output([*command, "--prompt", "What is the capital of France?", *flags], text=True)
    return int(re.search(r"Generation: (\d+) tokens", printed)[1])


@pytest.mark.parametrize("fault", FOLDER_FAULTS)
def test_it_runs_on_before_the_repair_and_stops_after_it(tmp_path, fault):
    folder = never_stopping_folder(tmp_path / "model", fault)
    assert (endmark.check(folder, **CHOSEN).ok, tokens_generated(folder)) == (False, LIMIT)
    assert endmark.fix(folder, in_place=True, **CHOSEN).after.ok
    assert tokens_generated(folder) == WHOLE_ANSWER


def test_the_launch_flags(tmp_path):
    folder = never_stopping_folder(tmp_path / "model")
    assert tokens_generated(folder, *endmark.fix(folder, **CHOSEN).launch_flags["mlx-lm"]) == WHOLE_ANSWER
