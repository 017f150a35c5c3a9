"""Devices that compute nothing, but use the host and the clock as a GPU would."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from tokenmill.backends.backend import Backend, Runner
from tokenmill.backends.batch import Floats, ForwardBatch, Ints, SamplerOutput, SamplingBatch
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.sections import BackendConfig, StepLimits

_CALLS_WITH_A_GRAPH = 30
"""Into PyTorch: the upload, the replay, the sampler and the download."""
_CALLS_PER_LAYER = 7
_MOST_TOKENS_IN_A_GRAPH = 512
_WORK = bytes(4096)
"""Hashing it takes some microseconds without the GIL, as a call into PyTorch does."""
_TOKEN_IDS = range(1, 512)


@dataclass(frozen=True)
class StandInGpu:
    """A `Platform`, and its own `Backend`."""

    num_layers: int
    step_seconds: float
    token_seconds: float

    collectives = "gloo"
    visible_devices = "STAND_IN_DEVICES"
    ray_resource = "GPU"
    arithmetic = "none"
    block_bytes = 2**12
    overlaps = True

    def count_devices(self) -> int:
        return 1

    def free_memory(self, config: BackendConfig) -> int:
        return 2**30

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        return self

    def spare_memory(self, limits: StepLimits) -> int:
        return 2**26

    def start(self, limits: StepLimits, num_blocks: int) -> Runner:
        return _Runner(self)


class _Runner:
    def __init__(self, gpu: StandInGpu) -> None:
        self._gpu = gpu
        self._idle_at = 0.0
        self._random = np.random.default_rng(0)

    def run(
        self, batch: ForwardBatch[Ints], draws: SamplingBatch, hidden: Floats | None = None
    ) -> Callable[[], SamplerOutput]:
        """Each call queues an equal share of the step, which begins once the device is idle."""
        gpu, tokens, calls = self._gpu, len(batch.token_ids), _CALLS_WITH_A_GRAPH
        if tokens > _MOST_TOKENS_IN_A_GRAPH:
            calls += _CALLS_PER_LAYER * gpu.num_layers
        share = (gpu.step_seconds + tokens * gpu.token_seconds) / calls
        for _ in range(calls):
            hashlib.md5(_WORK, usedforsecurity=False)
            self._idle_at = max(self._idle_at, time.monotonic()) + share
        output, ends_at = SamplerOutput.blank(draws), self._idle_at
        output.token_ids[:] = self._random.integers(
            _TOKEN_IDS.start, _TOKEN_IDS.stop, len(output.token_ids)
        )

        def wait() -> SamplerOutput:
            time.sleep(max(ends_at - time.monotonic(), 0))
            return output

        return wait

    def copy_block(self, source: int, target: int) -> None:
        """There is no cache."""

    def close(self) -> None:
        """Nor any other memory."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("a stand-in GPU only generates")

    forward = load_adapter = read_blocks = write_blocks = _refuse


# About the goals for an H100: 170 and 850 tokens a second for one stream.
LARGE = StandInGpu(32, 5.8e-3, 12e-6)
SMALL = StandInGpu(16, 1.15e-3, 4e-6)
