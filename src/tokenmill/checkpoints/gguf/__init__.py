"""GGUF, the format of llama.cpp, translated to Transformers' config keys and tensor names."""
