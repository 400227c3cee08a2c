"""Resolves the name that a user typed to a model's files: on the disk, on the hub, at a URL or in Ollama's store."""
