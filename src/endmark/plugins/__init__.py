"""Makes vLLM and transformers, which read Hugging Face files, follow a GGUF's token contract."""
