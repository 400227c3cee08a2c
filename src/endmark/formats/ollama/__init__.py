"""Ollama's own files. Its Go templates are rendered by `formats.template`."""
