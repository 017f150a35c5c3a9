"""LoRA adapters: how a request names one, and how its files are read, checked and kept."""
