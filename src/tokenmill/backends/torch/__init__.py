"""Eager PyTorch: the readable reference for every kernel."""
