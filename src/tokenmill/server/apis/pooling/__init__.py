"""Embeddings, scores and reranking."""
