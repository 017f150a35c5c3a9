"""Gemma 4: its block, its config and tensor names, and its GGUF files."""
