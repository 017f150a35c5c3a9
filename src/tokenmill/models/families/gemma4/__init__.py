"""Gemma 4: its block, its config and tensor names, its towers for images, and its GGUF files."""
