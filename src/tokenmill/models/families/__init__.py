"""One module per family: its config keys and tensor names, in Transformers and in GGUF."""
