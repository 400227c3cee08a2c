"""Reads and writes GGUF headers, and gives typed access to their metadata."""
