"""Builds a tokenizer from a bare vocabulary, for models that have no tokenizer.json."""
