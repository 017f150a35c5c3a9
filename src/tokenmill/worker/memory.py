"""Whether the weights fit, and how much of what is left becomes the cache."""

import math
from collections.abc import Iterable

from tokenmill.backends.backend import DevicePolicy
from tokenmill.checkpoints import StoredTensor
from tokenmill.config.choices import Quantization
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError

_BYTES_PER_WEIGHT: dict[Quantization, float] = {"int8": 1.06, "int4": 0.65}
"""With the scales, and the parts that `int4` holds at more bits."""


def check_weights_fit(
    name: str,
    tensors: Iterable[StoredTensor],
    config: BackendConfig,
    policy: DevicePolicy,
    free: int,
) -> None:
    sizes = [(math.prod(tensor.shape), tensor.nbytes) for tensor in tensors]
    plain = {"auto": policy.auto_weight_bytes, "float32": 4}.get(config.dtype, 2)

    def need(quantization: Quantization | None) -> float:
        width = _BYTES_PER_WEIGHT[quantization] if quantization else plain
        # What the checkpoint has compressed stays as it is.
        return sum(stored if stored < 2 * count else count * width for count, stored in sizes)

    needed = need(config.quantization)
    if needed <= free:
        return
    ways = [
        f"quantization={quantization!r} would need {_in_words(need(quantization))}"
        for quantization in _BYTES_PER_WEIGHT
        if need(quantization) < 0.95 * needed
    ]
    ways.append("tensor_parallel_size or pipeline_parallel_size would spread it over more devices")
    raise ConfigError(
        f"{name} is too large: its weights need about {_in_words(needed)}, and "
        f"{_in_words(free)} of memory is free; {'; '.join(ways)}"
    )


def count_blocks(
    asked: int | None, policy: DevicePolicy, limits: StepLimits, block_bytes: int, spare: int
) -> int:
    """`asked` is `kv_cache_memory_bytes`."""
    block_bytes = max(block_bytes, 1)  # A stage may hold no mixer that caches.
    if asked is not None:
        if asked < block_bytes * limits.num_groups:
            raise ConfigError(
                f"kv_cache_memory_bytes is {asked}, but one block takes "
                f"{block_bytes * limits.num_groups}"
            )
        if asked > spare:
            raise ConfigError(
                f"kv_cache_memory_bytes is {asked}, but only {spare} bytes of memory are available"
            )
        return asked // block_bytes
    count, advice = spare // block_bytes, "a higher gpu_memory_utilization, or "
    if policy.is_host:
        # The host's memory has other users. Room beyond what the running requests can fill still
        # serves the prefix cache.
        enough = limits.max_num_seqs * limits.num_groups * limits.table_width
        count, advice = min(count // 2, max(enough, 2**30 // block_bytes)), ""
    if count < limits.num_groups:
        raise ConfigError(f"no memory is left for the KV cache; try {advice}quantization='int8'")
    return count


def _in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
