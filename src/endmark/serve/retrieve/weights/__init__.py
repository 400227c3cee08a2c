"""Weights that the server applies itself, with numpy: dense layers and reranker heads."""
