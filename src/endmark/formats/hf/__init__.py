"""The config and tokenizer files of a Hugging Face model, as transformers and sentence-transformers read them."""
