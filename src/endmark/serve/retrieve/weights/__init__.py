"""Weights that the server applies itself, with numpy: dense layers, reranker heads and segment embeddings."""
