"""Checks by running: `verify` for a file, and `probe` for a server."""
