"""Runs a model's own Transformers definition, with our paged attention in place of its own."""
