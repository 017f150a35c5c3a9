"""Trials of the kernels on the device: to choose their tiles, and to check their results."""
