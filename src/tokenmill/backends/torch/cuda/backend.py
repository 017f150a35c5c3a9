"""Loads a model onto a GPU, measures what a step needs, and prepares its graphs."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence

import torch
import triton
from torch import Tensor

from tokenmill.backends.batch import Input, Shape
from tokenmill.backends.group import Group
from tokenmill.backends.ops import Model, ModelBuilder, Program
from tokenmill.backends.programs import programs_of
from tokenmill.backends.torch.backend import DTYPES
from tokenmill.backends.torch.cache import block_bytes, scale_bytes
from tokenmill.backends.torch.compilation.model import CompiledProgram, Forward
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.graphs import StepGraphs, shapes_to_capture
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import has_one_tile
from tokenmill.backends.torch.cuda.kernels.penalties import TokenCounts, demanding_penalties
from tokenmill.backends.torch.cuda.offload import HostExperts
from tokenmill.backends.torch.cuda.ops import CudaOps
from tokenmill.backends.torch.cuda.padding import FixedInputs, Packing, mixed_shape
from tokenmill.backends.torch.cuda.runner import CapturedProgram, CudaRunner
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, demanding_batch, sample
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.backends.torch.cuda.tuning.tiles import attach
from tokenmill.backends.torch.cuda.tuning.trials import Trials
from tokenmill.backends.torch.cuda.uploads import PinnedUploader
from tokenmill.backends.torch.weights import fp8
from tokenmill.backends.tuning import Tuning
from tokenmill.config.compilation import CompilationPlan, plan_compilation
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)

_KERNELS_REVISION = 2
"""As `numerics.REVISION`, for a release that changes only a GPU's bits or its cache's layout."""
_GRAPH_BYTES = 8 << 20
"""Set aside for what the driver keeps of each graph."""
_SLACK_BYTES = 256 << 20
"""Set aside for kernels that load later, for the workspaces of libraries, and for rounding."""


class CudaBackend:
    overlaps = True

    def __init__(self, gpu: Gpu, config: BackendConfig, build: ModelBuilder, group: Group) -> None:
        self._gpu = gpu
        self._config = config
        self._count_bytes = 0
        attach(gpu.place, gpu.specs)
        with self._working("loading the weights"):
            self._free_before = gpu.memory().free
            self._host = HostExperts(gpu, config) if config.offloaded_routers else None
            dtype = DTYPES.get(config.dtype, torch.bfloat16)
            self._cache_dtype = torch.int8 if config.kv_cache_dtype == "int8" else dtype
            self.ops = CudaOps(dtype, gpu.place, config, group, self._host, PinnedUploader(gpu))
            self.model: Model[Tensor] = build(self.ops)
        is_weight_only = fp8.WEIGHT_ONLY in self.ops.weights.quantized
        if is_weight_only and gpu.specs.capability < fp8.LEAST_CAPABILITY:
            logger.warning(
                "%s has no FP8 tensor cores, which need compute capability 8.9. So FP8 is "
                "weight-only: it saves memory and bandwidth, and matmuls are in %s",
                gpu.name,
                str(dtype).removeprefix("torch."),
            )
        self._host_arithmetic = [self._host.load()] if self._host else []
        self.weights = self.ops.weights.table
        self.logprobs_mode = config.logprobs_mode
        self._trials = Trials(gpu, config, self.ops, self.model, self._cache_dtype)

    @property
    def arithmetic(self) -> str:
        versions = f"torch {torch.__version__} and triton {triton.__version__}"
        parts = [f"{versions} on {self._gpu.name}", f"kernels of revision {_KERNELS_REVISION}"]
        parts.append(str(self.ops.dtype).removeprefix("torch."))
        parts += [f"{format} weights" for format in sorted(self.ops.weights.quantized)]
        parts += ["int8 keys and values"] * (self._cache_dtype == torch.int8)
        parts += self._host_arithmetic
        if self._config.deterministic:
            parts.append("batch-invariant" + " with one matmul tile" * has_one_tile())
        return ", ".join(parts)

    @property
    def block_bytes(self) -> int:
        return block_bytes(self.model.caches, self._cache_dtype)

    @property
    def scale_bytes(self) -> int:
        return scale_bytes(self.model.caches, self._cache_dtype)

    @property
    def state_bytes(self) -> int:
        return 4 * self.ops.states.width

    def tune(self, limits: StepLimits) -> Tuning:
        with self._working("tuning"), torch.inference_mode():
            return self._trials.tune(limits)

    def spare_memory(self, limits: StepLimits) -> int:
        """What a step allocates depends on its shape alone, so padding shows the peak."""
        self._check(limits)
        plan, gpu = self._plan(limits), self._gpu
        programs = programs_of(self.model).values()

        def peak(program: Program[Tensor], shape: Shape) -> int:
            inputs = program.inputs
            # Float inputs, such as an image's patches, arrive in float32 and stay for the step.
            uploaded = 4 * sum(shape.along(given.axis) * given.width for given in inputs)
            return uploaded + gpu.peak(
                functools.partial(self._rehearse, program.forward, inputs, [shape], limits)
            )

        with self._working("trying the largest step"), torch.inference_mode():
            self.ops.allocate_caches(self.model.caches, 1, self._cache_dtype)
            self.ops.states.allocate(1)
            needed = max(peak(program, _largest_shape(limits)) for program in programs)
            for program in programs if plan.capture_sizes else ():  # graphs have pools of their own
                needed += peak(program, mixed_shape(plan.capture_sizes[-1], limits))
            free, total = gpu.memory()
        graphs = len(shapes_to_capture(plan, limits)) + plan.piecewise * len(plan.capture_sizes)
        needed += _GRAPH_BYTES * graphs * len(programs) + self._count_bytes
        allowed = int(self._config.memory_utilization * total) - (self._free_before - free)
        return max(min(allowed, free) - needed - _SLACK_BYTES, 0)

    def start(self, limits: StepLimits, num_blocks: int) -> CudaRunner:
        self._check(limits)
        with self._working("allocating the KV cache"):
            self.ops.allocate_caches(self.model.caches, num_blocks, self._cache_dtype)
            self.ops.states.allocate(limits.num_state_slots)
        capture = functools.partial(self._capture_all, self._plan(limits), limits)
        with self._working("warming up"), torch.inference_mode(), self._trials.announcing():
            runner = CudaRunner(
                self._gpu, self.ops, capture, self.logprobs_mode, self._host, limits.max_num_seqs
            )
        if self._host:
            self._host.start()
        return runner

    def _check(self, limits: StepLimits) -> None:
        with self._working("checking the kernels"), torch.inference_mode():
            self._trials.check(limits, has_graphs=bool(self._plan(limits).capture_sizes))

    def _capture_all(self, plan: CompilationPlan, limits: StepLimits) -> dict[str, CapturedProgram]:
        programs = programs_of(self.model).items()
        return {name: self._capture(program, plan, limits) for name, program in programs}

    def _capture(
        self, program: Program[Tensor], plan: CompilationPlan, limits: StepLimits
    ) -> CapturedProgram:
        shapes = [] if "patch" in program.outputs.values() else shapes_to_capture(plan, limits)
        pool = self._gpu.graph_pool() if plan.capture_sizes else None
        compiled, graphs = CompiledProgram(program, plan, self.ops, graphs=pool), None
        if pool is not None and shapes:
            graphs = StepGraphs(
                compiled, pool, shapes, self._inputs(program.inputs, shapes, limits)
            )
        self._rehearse(compiled.compiled, program.inputs, _other_shapes(shapes, limits), limits)
        return CapturedProgram(compiled, Packing(program.inputs), graphs)

    def _plan(self, limits: StepLimits) -> CompilationPlan:
        return plan_compilation(
            self._config.compilation,
            enforce_eager=self._config.enforce_eager,
            max_tokens=limits.max_rows,
            max_seqs=limits.max_num_seqs,
            has_graphs=True,
            default_mode=0,
            offloads=self._host is not None,
        )

    def _inputs(
        self, inputs: Sequence[Input], shapes: Sequence[Shape], limits: StepLimits
    ) -> FixedInputs:
        like = torch.empty(0, dtype=self.ops.dtype, device=self._gpu.place)
        return FixedInputs(inputs, shapes, limits, like)

    def _rehearse(
        self, forward: Forward, inputs: Sequence[Input], shapes: Sequence[Shape], limits: StepLimits
    ) -> None:
        """Run steps of padding and sample from the last, which makes Triton compile for them."""
        fixed = self._inputs(inputs, shapes, limits)
        for shape in shapes:
            batch = fixed.view(shape)
            output = next(iter(forward(batch).values()))[: shape.rows]
        sampling = demanding_batch(len(output))
        uploaded = Staging(self._gpu).upload(arrays_to_upload(sampling, self.logprobs_mode))
        results = sample(output, sampling, uploaded, self.logprobs_mode)
        resolve_ids(batch.token_ids, results)
        uploaded = Staging(self._gpu).upload(demanding_penalties())
        TokenCounts(1).penalize(output[:1].float(), uploaded, results)
        self._count_bytes = TokenCounts(limits.max_num_seqs).bytes_for(output.shape[1])

    @contextlib.contextmanager
    def _working(self, activity: str) -> Iterator[None]:
        try:
            with self._gpu.current():
                yield
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{self._gpu.name} ran out of memory while {activity}. Lower "
                "gpu_memory_utilization, kv_cache_memory_bytes or max_num_batched_tokens, or use "
                "quantization, more GPUs or, for a mixture of experts, cpu_offload_gb"
            ) from error


def _largest_shape(limits: StepLimits) -> Shape:
    shape = mixed_shape(limits.max_num_batched_tokens, limits)
    return shape._replace(patches=limits.max_num_patches)


def _other_shapes(captured: Sequence[Shape], limits: StepLimits) -> list[Shape]:
    """Steps of the sizes that graphs do not reach, a factor of two apart, and the largest last."""
    most = limits.max_num_batched_tokens
    sizes = [1 << power for power in range(most.bit_length()) if 1 << power < most]
    shapes = [mixed_shape(size, limits) for size in sizes]  # the first of these decodes
    return [*(shape for shape in shapes if shape not in captured), _largest_shape(limits)]
