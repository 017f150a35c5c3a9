"""PyTorch: the readable reference for every kernel, and the way to accelerators."""
