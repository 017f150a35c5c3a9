"""NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs."""
