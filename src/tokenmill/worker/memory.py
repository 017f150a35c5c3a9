"""Whether the weights fit, and how much of what is left becomes the cache."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tokenmill.backends.backend import DevicePolicy
from tokenmill.backends.weights import kept_format
from tokenmill.checkpoints import StoredTensor
from tokenmill.config.choices import Quantization
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError

_BYTES_PER_WEIGHT: dict[Quantization, float] = {"int8": 1.06, "int4": 0.65, "fp8": 1.01}
"""With the scales, and the parts that `int4` holds at more bits."""
_SLOTS_PER_SEQUENCE = 6
"""A running request holds two state slots, and its prompt and reply leave up to four snapshots."""
_FEW_SLOTS = 16
"""Even one sequence has a use for these: for drafts, and to return to an earlier conversation."""
_ENOUGH_SLOTS = 128
"""Up to this many, further snapshots get the memory that the blocks have no use for."""


def weight_bytes(
    tensors: Iterable[StoredTensor], config: BackendConfig, policy: DevicePolicy
) -> float:
    """About how much memory they take."""
    plain = {"auto": policy.auto_weight_bytes, "float32": 4}.get(config.dtype, 2)
    width = _BYTES_PER_WEIGHT[config.quantization] if config.quantization else plain

    def size(tensor: StoredTensor) -> float:
        count = math.prod(tensor.shape)
        is_kept = policy.keeps_codes and kept_format(tensor, config.quantization)
        is_replaced = tensor.coded and not is_kept
        # Otherwise, what the checkpoint has compressed stays as it is.
        return count * width if is_replaced or tensor.nbytes >= 2 * count else tensor.nbytes

    return sum(map(size, tensors))


def check_weights_fit(
    name: str,
    tensors: Sequence[StoredTensor],
    config: BackendConfig,
    policy: DevicePolicy,
    free: int,
    movable: float = 0,
) -> None:
    """`movable` is how many of their bytes `cpu_offload_gb` could move to the host."""

    def need(quantization: Quantization | None) -> float:
        return weight_bytes(tensors, replace(config, quantization=quantization), policy)

    needed = need(config.quantization)
    if needed <= free:
        return
    ways = [
        f"quantization={quantization!r} would need {in_words(need(quantization))}"
        for quantization in _BYTES_PER_WEIGHT
        if need(quantization) < 0.95 * needed and (quantization != "fp8" or policy.quantizes_to_fp8)
    ]
    if movable:
        ways.append(f"a higher cpu_offload_gb would move up to {in_words(movable)} to the CPU")
    ways.append("tensor_parallel_size or pipeline_parallel_size would spread it over more devices")
    raise ConfigError(
        f"{name} is too large: its weights need about {in_words(needed)}, and "
        f"{in_words(free)} of memory is free; {'; '.join(ways)}"
    )


def size_caches(
    asked: int | None,
    policy: DevicePolicy,
    limits: StepLimits,
    block_bytes: int,
    state_bytes: int,
    spare: int,
) -> tuple[int, int | None]:
    """The number of blocks, and of state slots if the worker has any, within one budget.

    Each gets half of it, and whatever the other has no use for.
    """
    if not state_bytes:
        return _count_blocks(asked, policy, limits, block_bytes, spare), None
    _check_available(asked, spare)
    budget = asked if asked is not None else spare // 2 if policy.is_host else spare
    least = block_bytes * limits.num_groups
    if budget < state_bytes + least:
        given = "kv_cache_memory_bytes is" if asked is not None else "the bytes left for caches are"
        raise ConfigError(
            f"{given} {budget}, but one sequence needs {state_bytes + least}: {state_bytes} for "
            f"its recurrent state and {least} for a block"
        )
    wanted_blocks = _enough_blocks(limits, max(block_bytes, 1))
    wanted_slots = max(_SLOTS_PER_SEQUENCE * limits.max_num_seqs, _FEW_SLOTS)
    half, unused = min(budget // 2, budget - least), budget - wanted_blocks * block_bytes
    num_slots = max(
        1,
        min(half // state_bytes, wanted_slots),
        min(unused // state_bytes, max(wanted_slots, _ENOUGH_SLOTS)),
    )
    if not block_bytes:  # A stage may hold only recurrent mixers.
        return wanted_blocks, num_slots
    num_blocks = (budget - num_slots * state_bytes) // block_bytes
    is_shared = asked is None and policy.is_host
    return min(num_blocks, wanted_blocks) if is_shared else num_blocks, num_slots


def _count_blocks(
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
        _check_available(asked, spare)
        return asked // block_bytes
    count, advice = spare // block_bytes, "a higher gpu_memory_utilization, or "
    if policy.is_host:
        # The host's memory has other users.
        count, advice = min(count // 2, _enough_blocks(limits, block_bytes)), ""
    if count < limits.num_groups:
        raise ConfigError(f"no memory is left for the KV cache; try {advice}quantization='int8'")
    return count


def _enough_blocks(limits: StepLimits, block_bytes: int) -> int:
    """Room beyond what the running requests can fill still serves the prefix cache."""
    return max(limits.max_num_seqs * limits.num_groups * limits.table_width, 2**30 // block_bytes)


def _check_available(asked: int | None, spare: int) -> None:
    if asked is not None and asked > spare:
        raise ConfigError(
            f"kv_cache_memory_bytes is {asked}, but only {spare} bytes of memory are available"
        )


def in_words(size: float) -> str:
    if 0 < size < 2**20:
        return f"{math.ceil(size / 2**10):,} KiB"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
