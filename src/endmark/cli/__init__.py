"""The `endmark` command."""

from endmark.cli.app import main

__all__ = ["main"]
