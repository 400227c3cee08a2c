"""File formats: GGUF headers, the files of a Hugging Face model, Ollama's manifests, and chat templates."""
