"""`LLM` and `AsyncLLM`, and everything about text: the engine below knows only token ids."""
