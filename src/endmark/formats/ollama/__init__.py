"""Ollama's manifests and Go templates."""
