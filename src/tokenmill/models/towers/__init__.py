"""Towers, which turn images and sound into embeddings for a model's text program."""
