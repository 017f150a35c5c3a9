"""The parts of `AsyncLLM` other than generating, each a base class of it."""
