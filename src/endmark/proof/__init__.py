"""Checks that run a model: `verify` for a file, `probe` for a server, and `tokens` for one input."""
