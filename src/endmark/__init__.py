"""Make a model get the tokens it was trained on and stop where it should, in any engine.

The names listed here are the public API. Everything in the submodules is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from endmark.api.checking import check, check_all
    from endmark.api.describing import Description, show
    from endmark.api.diffing import Change, diff
    from endmark.api.exporting import export, for_transformers
    from endmark.api.fixing import fix, undo
    from endmark.api.reports import Repair, Report
    from endmark.api.training import check_training
    from endmark.checks.findings import Finding, Skipped
    from endmark.contract.values import Contract, Evidence
    from endmark.errors import EndmarkError

__all__ = [
    "Change",
    "Contract",
    "Description",
    "EndmarkError",
    "Evidence",
    "Finding",
    "Repair",
    "Report",
    "Skipped",
    "check",
    "check_all",
    "check_training",
    "diff",
    "export",
    "fix",
    "for_transformers",
    "show",
    "undo",
]

# A name is imported when it is first used, so that a command pays only for its own code.
_MODULES = {
    "endmark.api.checking": ("check", "check_all"),
    "endmark.api.reports": ("Report", "Repair"),
    "endmark.api.describing": ("Description", "show"),
    "endmark.api.diffing": ("Change", "diff"),
    "endmark.api.exporting": ("export", "for_transformers"),
    "endmark.api.fixing": ("fix", "undo"),
    "endmark.api.training": ("check_training",),
    "endmark.contract.values": ("Contract", "Evidence"),
    "endmark.errors": ("EndmarkError",),
    "endmark.checks.findings": ("Finding", "Skipped"),
}

if not TYPE_CHECKING:  # A type checker would take every misspelled name for one of these.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'endmark' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
