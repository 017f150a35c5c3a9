"""Only aliases, at the paths that vLLM has."""
