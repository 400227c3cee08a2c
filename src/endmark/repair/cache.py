"""The folder in which endmark keeps files that it can regenerate."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "endmark"
    return Path(os.environ.get("ENDMARK_CACHE") or default).absolute()
