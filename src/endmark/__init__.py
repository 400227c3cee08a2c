"""Make GGUF models start and end on the right tokens, in any engine.

The names listed here are the public API. Everything in the submodules is private.
"""

from endmark.api import Description, Repair, Report, check, fix, show
from endmark.contract import Contract, Evidence
from endmark.errors import EndmarkError
from endmark.findings import Finding, Skipped

__all__ = [
    "Contract",
    "Description",
    "EndmarkError",
    "Evidence",
    "Finding",
    "Repair",
    "Report",
    "Skipped",
    "check",
    "fix",
    "show",
]
