"""What start-up and the worker need from a backend. Public, for packages that add a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats, ForwardBatch, Ints, SamplerOutput, SamplingBatch
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.choices import KVCacheDtype, LogprobsMode, MemoryPart
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.messages.adapter import Adapter


class Runner(Protocol):
    """A model with its cache and buffers. One thread calls it, and calls take effect in order.

    To run more than the text program, derive from `programs.ProgramRunner`.
    """

    def run(
        self, batch: ForwardBatch[Ints], draws: SamplingBatch, hidden: Floats | None = None
    ) -> Callable[[], SamplerOutput]:
        """Start a forward pass and sampling. The result waits for them to end.

        The arrays may change once this returns. At most two runs are unread at a time.
        """

    def forward(self, batch: ForwardBatch[Ints], hidden: Floats | None = None) -> Floats:
        """A forward pass without sampling, and a copy of what the model returned."""

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Replace everything in a preallocated slot."""

    def copy_block(self, source: int, target: int) -> None:
        """In every cache."""

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """A copy in host memory, [blocks, `block_bytes`], in the backend's own layout."""

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        """The inverse of `read_blocks`."""

    def close(self) -> None:
        """Free the weights, the cache and the threads."""


class Backend(Protocol):
    """One model with its weights in memory. Choose a cache size, then `start`."""

    @property
    def arithmetic(self) -> str:
        """Names the kernels and number formats, for people, fingerprints and cache keys."""

    @property
    def block_bytes(self) -> int:
        """The memory of one block, over all caches."""

    @property
    def overlaps(self) -> bool:
        """Whether `Runner.run` returns while the device works, and takes ids that are pending."""

    def spare_memory(self, limits: StepLimits) -> int:
        """The most bytes that caches could take, after the buffers of the largest step."""

    def start(self, limits: StepLimits, num_blocks: int) -> Runner: ...


@runtime_checkable
class ScaledCache(Protocol):
    """A `Backend` whose keys and values have scales."""

    @property
    def scale_bytes(self) -> int:
        """Their part of `block_bytes`, which comes on top of the size that a cache is given."""


@runtime_checkable
class Scorer(Protocol):
    """A `Backend` that honours `BackendConfig.logprobs_mode`."""

    logprobs_mode: LogprobsMode


@runtime_checkable
class _KeepsState(Protocol):
    state_bytes: int


def state_bytes(backend: Backend) -> int:
    """The memory of one slot of recurrent state, which a backend has as an attribute if it has
    `Ops.recurrence`. It starts with `StepLimits.num_state_slots`, and its runner is `StateSlots`.
    """
    return backend.state_bytes if isinstance(backend, _KeepsState) else 0


@runtime_checkable
class StateSlots(Protocol):
    """A `Runner` with recurrent state. A slot's bytes are in the backend's own layout."""

    def read_state(self, slot: int, start: int, stop: int) -> NDArray[np.uint8]:
        """A copy of some of a slot's bytes in host memory."""

    def write_state(self, slot: int, start: int, data: NDArray[np.uint8]) -> None: ...


class ThreadPool(Protocol):
    def limit_threads(self, most: int, /) -> None:
        """From now on use at most this many of the threads. No result changes."""


@runtime_checkable
class _HasThreadPool(Protocol):
    thread_pool: ThreadPool


def thread_pools(*backends: object) -> list[ThreadPool]:
    """Of those backends that can leave some of their cores to other engines."""
    return [each.thread_pool for each in backends if isinstance(each, _HasThreadPool)]


@runtime_checkable
class LiveRunner(Protocol):
    """A `Runner` whose weights can change, and whose memory can be lent to another program.

    No run is unread during a call, and none starts until both parts of the memory are back.
    """

    def update_weights(
        self, tensors: Mapping[str, StoredTensor], are_borrowed: bool, has_files: bool = True
    ) -> None:
        """`WeightTable.update`. The weights' memory is not released."""

    def release(self, part: MemoryPart, keeps_weights: bool) -> None:
        """Give memory back, if it is still held. Kept weights wait in the host's memory.

        Vectors, such as norms and biases, always stay.
        """

    def restore(self, part: MemoryPart) -> None:
        """Take it again, if it was released."""


@runtime_checkable
class ChecksWeights(Protocol):
    """A `LiveRunner` whose memory depends on the float types of its first weights."""

    def check_weights(self, tensors: Mapping[str, StoredTensor]) -> None:
        """`WeightTable.check`."""


@dataclass(frozen=True)
class DevicePolicy:
    """The defaults that suit a kind of device."""

    is_host: bool
    """Whether it is the host's own cores and memory, which workers and other programs share."""
    max_num_batched_tokens: int
    auto_weight_bytes: int = 2
    """The size of a weight under `dtype="auto"`."""
    chooses_kv_cache_dtype: bool = False
    """Whether its backends honour `BackendConfig.kv_cache_dtype`."""
    offloads_experts: bool = False
    """Whether they honour `BackendConfig.offloaded_routers`."""
    keeps_codes: bool = False
    """Whether they hold a `StoredTensor.coded` as codes, and not as the floats that it reads as."""
    runs_towers: bool = False
    """Whether they have the ops for images and sound, and start a `ProgramRunner`."""
    has_int8_kv_cache: bool = False
    """Whether they honour a `kv_cache_dtype` of `int8`, even if they honour no other."""
    quantizes_to_fp8: bool = False
    """Whether they honour `BackendConfig.quantization="fp8"`."""

    def honours(self, kv_cache_dtype: KVCacheDtype) -> bool:
        return self.chooses_kv_cache_dtype or (self.has_int8_kv_cache and kv_cache_dtype == "int8")


HOST = DevicePolicy(is_host=True, max_num_batched_tokens=512)
ACCELERATOR = DevicePolicy(is_host=False, max_num_batched_tokens=4096)


class Platform(Protocol):
    """A kind of device. The entry points in the group `tokenmill.platforms` are instances.

    Getting one must be cheap, and work without its device or its packages. It may have an attribute
    `policy`, a `DevicePolicy`. The default is `ACCELERATOR`, or `HOST` without `visible_devices`.
    """

    @property
    def collectives(self) -> str:
        """The `torch.distributed` backend for its tensors."""

    @property
    def visible_devices(self) -> str | None:
        """The environment variable that lists a process's devices. None on a CPU."""

    @property
    def ray_resource(self) -> str:
        """What Ray calls one device."""

    def count_devices(self) -> int:
        """On this host. Raises `ConfigError`, naming the cause, if a package is missing."""

    def free_memory(self, config: BackendConfig) -> int:
        """The bytes that weights could take."""

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        """Read the weights. An option in `config` that cannot be honoured is a `ConfigError`."""


@runtime_checkable
class _HasPolicy(Protocol):
    policy: DevicePolicy


def policy_of(platform: Platform) -> DevicePolicy:
    if isinstance(platform, _HasPolicy) and isinstance(platform.policy, DevicePolicy):
        return platform.policy
    return HOST if platform.visible_devices is None else ACCELERATOR


@runtime_checkable
class _MapsWeights(Protocol):
    mapped_bytes: int


def mapped_bytes(backend: Backend) -> int:
    """Its weights that lie in the page cache, which the system counts as available memory."""
    return backend.mapped_bytes if isinstance(backend, _MapsWeights) else 0
