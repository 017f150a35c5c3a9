"""Matmuls: one Triton kernel for every format of weights, and the ops that choose it or cuBLAS."""
