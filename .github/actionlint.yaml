self-hosted-runner:
  labels: [cuda-1, cuda-2, cuda-4, cuda-16, npu-1, npu-2, npu-4, npu-16]
