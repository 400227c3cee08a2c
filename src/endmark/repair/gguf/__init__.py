"""Writes edits into a GGUF file."""
