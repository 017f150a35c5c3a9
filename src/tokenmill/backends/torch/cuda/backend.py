"""Loads a model onto a GPU, measures what a step needs, and prepares its graphs."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import triton
from torch import Tensor

from tokenmill.backends.group import Group
from tokenmill.backends.ops import Model, ModelBuilder
from tokenmill.backends.torch.backend import DTYPES
from tokenmill.backends.torch.cache import block_bytes
from tokenmill.backends.torch.compilation.model import CompiledModel, Forward
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.graphs import StepGraphs, shapes_to_capture
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.ops import CudaOps
from tokenmill.backends.torch.cuda.padding import FixedInputs, Shape
from tokenmill.backends.torch.cuda.runner import CudaRunner, Program
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, demanding_draws, sample
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.config.compilation import CompilationPlan, plan_compilation
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError

_GRAPH_BYTES = 8 << 20
"""Set aside for what the driver keeps of each graph."""
_SLACK_BYTES = 256 << 20
"""Set aside for kernels that load later, for the workspaces of libraries, and for rounding."""


class CudaBackend:
    overlaps = True

    def __init__(self, gpu: Gpu, config: BackendConfig, build: ModelBuilder, group: Group) -> None:
        self._gpu = gpu
        self._config = config
        with self._working("loading the weights"):
            self._free_before = gpu.memory().free
            self.ops = CudaOps(DTYPES.get(config.dtype, torch.bfloat16), gpu.place, config, group)
            self.model: Model[Tensor] = build(self.ops)

    @property
    def arithmetic(self) -> str:
        versions = f"torch {torch.__version__} and triton {triton.__version__}"
        parts = [f"{versions} on {self._gpu.name}", str(self.ops.dtype).removeprefix("torch.")]
        parts += [f"int{bits} weights" for bits in sorted(self.ops.weights.integer_widths)]
        return ", ".join([*parts, "batch-invariant"] if self._config.deterministic else parts)

    @property
    def block_bytes(self) -> int:
        return block_bytes(self.model.caches, self.ops.dtype)

    def spare_memory(self, limits: StepLimits) -> int:
        """What a step allocates depends on its shape alone, so padding shows the peak."""
        plan, gpu = self._plan(limits), self._gpu
        largest = [Shape.mixed(limits.max_num_batched_tokens, limits)]
        captured = shapes_to_capture(plan, limits)
        with self._working("trying the largest step"), torch.inference_mode():
            self.ops.allocate_caches(self.model.caches, 1)
            needed = gpu.peak(lambda: self._rehearse(self.model.forward, largest, limits))
            if plan.capture_sizes:  # graphs have a pool of their own
                largest = [Shape.mixed(plan.capture_sizes[-1], limits)]
                needed += gpu.peak(lambda: self._rehearse(self.model.forward, largest, limits))
            free, total = gpu.memory()
        needed += _GRAPH_BYTES * (len(captured) + plan.piecewise * len(plan.capture_sizes))
        allowed = int(self._config.memory_utilization * total) - (self._free_before - free)
        return max(min(allowed, free) - needed - _SLACK_BYTES, 0)

    def start(self, limits: StepLimits, num_blocks: int) -> CudaRunner:
        plan = self._plan(limits)
        captured = shapes_to_capture(plan, limits)
        with self._working("allocating the KV cache"):
            self.ops.allocate_caches(self.model.caches, num_blocks)
        with self._working("warming up"), torch.inference_mode():
            pool = self._gpu.graph_pool() if plan.capture_sizes else None
            model = CompiledModel(self.model, plan, self.ops, graphs=pool)
            graphs = None
            if pool is not None and captured:
                graphs = StepGraphs(model.compiled, pool, captured, self._inputs(captured, limits))
            self._rehearse(model.compiled, _other_shapes(captured, limits), limits)
            probe = Shape(2, 1, 1)
            gives_tokens = len(self.model.forward(*self._inputs([probe], limits).view(probe))) == 2
            return CudaRunner(self._gpu, Program(self.ops, model.forward, graphs, gives_tokens))

    def _plan(self, limits: StepLimits) -> CompilationPlan:
        return plan_compilation(
            self._config.compilation,
            enforce_eager=self._config.enforce_eager,
            max_tokens=limits.max_num_batched_tokens,
            max_seqs=limits.max_num_seqs,
            has_graphs=True,
            default_mode=0,
        )

    def _inputs(self, shapes: Sequence[Shape], limits: StepLimits) -> FixedInputs:
        like = torch.empty(0, dtype=self.ops.dtype, device=self._gpu.place)
        return FixedInputs(shapes, limits, self.model.input_width, like)

    def _rehearse(self, forward: Forward, shapes: Sequence[Shape], limits: StepLimits) -> None:
        """Run steps of padding and sample from the last, which makes Triton compile for them."""
        inputs = self._inputs(shapes, limits)
        for shape in shapes:
            batch, hidden = inputs.view(shape)
            output = forward(batch, hidden)[: shape.rows]
        draws = demanding_draws(len(output))
        results = sample(output, draws, Staging(self._gpu).upload(arrays_to_upload(draws)))
        resolve_ids(batch.token_ids, results)

    @contextlib.contextmanager
    def _working(self, activity: str) -> Iterator[None]:
        try:
            with self._gpu.current():
                yield
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{self._gpu.name} ran out of memory while {activity}. Lower "
                "gpu_memory_utilization, kv_cache_memory_bytes or max_num_batched_tokens, or use "
                "quantization or more GPUs"
            ) from error


def _other_shapes(captured: Sequence[Shape], limits: StepLimits) -> list[Shape]:
    """Steps of the sizes that graphs do not reach, a factor of two apart, and the largest last."""
    most = limits.max_num_batched_tokens
    sizes = [1 << power for power in range(most.bit_length()) if 1 << power < most]
    shapes = [Shape.mixed(size, limits) for size in sizes]  # the first of these decodes
    return [*(shape for shape in shapes if shape not in captured), Shape.mixed(most, limits)]
