import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

# Templates render in a fork only where the process has one thread, and otherwise in a new Python, at ten times the
# cost. So numpy must not start a pool, and the forks find Jinja imported.
with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
    import numpy  # noqa: F401
import huggingface_hub.constants  # noqa: F401 - tests patch it, and the package does not import it.
import jinja2.ext
import jinja2.sandbox  # noqa: F401

pytest.register_assert_rewrite("support")

from endmark.formats.template import process  # noqa: E402
from support.bench import Bench  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ and sys.platform == "linux":
    # A worker's second thread only waits for orders.
    process._can_fork = lambda: "torch" not in sys.modules and len(list(Path("/proc/self/task").iterdir())) <= 2


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
