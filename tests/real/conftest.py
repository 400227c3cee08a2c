"""Tests against real engines and models. They fetch what they need, and fail if they cannot."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def corpus():
    """A folder with `templates/` and `vocab/` from llama.cpp's `models` folder."""
    folder = os.environ.get("ENDMARK_CORPUS")
    if not folder and not os.environ.get("CI"):
        pytest.skip("ENDMARK_CORPUS is not set")
    assert folder and Path(folder, "templates").is_dir(), "ENDMARK_CORPUS must name the corpus"
    return Path(folder)
