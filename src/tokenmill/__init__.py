"""An LLM inference and serving engine."""
