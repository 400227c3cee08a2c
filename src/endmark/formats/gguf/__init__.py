"""GGUF headers: bytes in, bytes out, and the metadata that they hold."""
