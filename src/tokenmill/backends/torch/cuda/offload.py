"""Mixtures of experts that stay in host memory, and run on the native CPU kernels.

Such a layer sends its input rows to the host and gets its output back, so its weights never cross
the bus. The host waits for the device there, which no CUDA graph can hold.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.backend import HOST
from tokenmill.backends.batch import NONE, Array, Axis, Floats, ForwardBatch, Input
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import MixtureSpec, Model, Ops, T
from tokenmill.backends.programs import Programs
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.backends.torch.opaque import opaque
from tokenmill.config.sections import AdapterLimits, BackendConfig, StepLimits

if TYPE_CHECKING:
    from tokenmill.backends.cpu.backend import CpuBackend
    from tokenmill.backends.cpu.runner import CpuRunner

_ROWS = HOST.max_num_batched_tokens
"""A longer step is computed in parts, since every layer has host buffers of this many rows."""
_LIMITS = StepLimits(1, _ROWS, 1, _ROWS)

_hosts: "weakref.WeakValueDictionary[int, HostExperts]" = weakref.WeakValueDictionary()
"""An op takes no objects, so it names its host by a number."""
_numbers = itertools.count()


@opaque("host_experts", mutates=("out",), splits=True)
def _host_experts(
    out: Tensor, x: Tensor, router_input: Tensor | None, host: int, layer: int
) -> None:
    _hosts[host].run(layer, out, [x] if router_input is None else [x, router_input])


class HostExperts:
    """`add` the layers, `load` them, and `start` after the warm-up, which they would only slow."""

    def __init__(self, gpu: Gpu, config: BackendConfig) -> None:
        self._config = dataclasses.replace(config, adapters=AdapterLimits())
        self._staging = Staging(gpu)
        self._specs: list[MixtureSpec] = []
        self._backend: CpuBackend | None = None
        self.runner: CpuRunner | None = None
        self._number = next(_numbers)
        _hosts[self._number] = self

    def add(self, spec: MixtureSpec) -> Callable[[Tensor, Tensor], Tensor]:
        host, index = self._number, len(self._specs)
        self._specs.append(spec)

        def layer(x: Tensor, router_input: Tensor) -> Tensor:
            out = x.new_empty(x.shape)
            _host_experts(out, x, None if router_input is x else router_input, host, index)
            return out

        return layer

    def load(self) -> str:
        """Returns the name of the kernels and their number formats."""
        from tokenmill.backends.cpu.backend import CpuBackend

        def build(ops: Ops[T], /) -> Model[T]:
            return Programs([], {str(i): _Layer(ops, spec) for i, spec in enumerate(self._specs)})

        config = dataclasses.replace(self._config, kv_cache_dtype="float16")  # It has no cache.
        self._backend = CpuBackend(config, build, Alone())
        return f"the experts of {len(self._specs)} of its layers on {self._backend.arithmetic}"

    def start(self) -> None:
        assert self._backend is not None
        self.runner = self._backend.start(_LIMITS, 0)

    def run(self, layer: int, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """Before `start`, it only makes the copies, whose device memory start-up measures."""
        if not len(out):
            return
        reads = [self._staging.download(x.float().contiguous().view(torch.int32)) for x in inputs]
        arrays = [read().view(np.float32) for read in reads]
        result = np.zeros_like(arrays[0])
        for start in range(0, len(out), _ROWS) if self.runner else ():
            rows = slice(start, start + _ROWS)
            result[rows] = self._compute(layer, arrays[0][rows], arrays[-1][rows])
        out.copy_(self._staging.upload([result])[0].view(out.shape))

    def _compute(self, layer: int, x: Floats, router_input: Floats) -> Floats:
        assert self.runner is not None
        zeros = np.zeros(len(x), np.int32)
        batch = ForwardBatch[Array](
            token_ids=zeros,
            positions=np.arange(len(x), dtype=np.int32),
            token_types=zeros,
            lora_slots=np.full_like(zeros, NONE),
            span_offsets=np.array([0, len(x)], np.int32),
            span_tables=zeros[:1],
            block_tables=np.zeros((1, 1, _LIMITS.table_width), np.int32),
            logit_rows=zeros[:0],
            logit_slots=zeros[:0],
            x=x,
            router_input=router_input,
        )
        return self.runner.launch(str(layer), batch)().tensors["out"]


class _Layer(Generic[T]):
    """One mixture as a program of its own."""

    outputs: Mapping[str, Axis] = {"out": "token"}

    def __init__(self, ops: Ops[T], spec: MixtureSpec) -> None:
        self._mixture = ops.mixture(spec)
        self.inputs = [
            Input("x", "token", spec.experts[0].up.weight.shape[1]),
            Input("router_input", "token", spec.router.weight.shape[1]),
        ]

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        return {"out": self._mixture(batch.arrays["x"], batch.arrays["router_input"])}
