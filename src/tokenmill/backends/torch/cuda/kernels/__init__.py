"""Triton kernels, each below the function that launches it.

A launcher reads no tensor on the host and chooses its grid from shapes alone, so a CUDA graph can
replay it. Tensors are contiguous. Counts that vary by step are not specialized on, so that serving
compiles nothing.
"""
