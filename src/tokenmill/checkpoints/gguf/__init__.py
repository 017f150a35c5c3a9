"""GGUF, the format of llama.cpp, presented in the spelling of Transformers."""
