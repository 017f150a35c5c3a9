"""The values that options with a fixed set of choices can take."""

from typing import Literal

Dtype = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
KVCacheDtype = Literal["auto", "float16", "int16", "int8"]
Quantization = Literal["int8", "int4", "fp8"]
StoredQuantization = Literal[
    "awq", "gptq", "compressed-tensors", "fbgemm_fp8", "gguf", "mxfp4", "modelopt"
]
BackendName = Literal["auto", "cpu", "torch"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
ModelImpl = Literal["auto", "vllm", "transformers"]
RunnerName = Literal["auto", "generate", "pooling"]
PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
ExecutorName = Literal["mp", "ray"]
SchedulingPolicy = Literal["fcfs", "priority"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
MemoryPart = Literal["weights", "kv_cache"]
