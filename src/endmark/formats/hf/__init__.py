"""The small files of a source model, as transformers and sentence-transformers read them."""
