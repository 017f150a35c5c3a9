"""A program's `forward`, compiled and captured at start-up, so that serving compiles nothing."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.backends.batch import ROW_INPUTS, ForwardBatch, Input, Shape
from tokenmill.backends.ops import Program
from tokenmill.backends.torch.compilation.graphs import GraphPool, PieceGraphs
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.config.compilation import CompilationMode, CompilationPlan, CompileRange
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)

Forward = Callable[[ForwardBatch[Tensor]], Mapping[str, Tensor]]

_TRACED_TOKENS, _TRACED_ROWS, _TRACED_PATCHES = 64, 7, 11
"""Unlike each other and every other length in the traced batch, so that a piece can tell."""


class CompiledProgram:
    """Make it once the caches are allocated, and before they are used: it writes to block 0."""

    def __init__(
        self,
        program: Program[Tensor],
        plan: CompilationPlan,
        ops: TorchOps,
        graphs: GraphPool | None = None,
    ) -> None:
        self._plan = plan
        self.inputs, self.outputs = program.inputs, program.outputs
        self._per_token = [i.name for i in (*ROW_INPUTS, *self.inputs) if i.axis == "token"]
        self._step = functools.partial(_dummy_step, ops, self.inputs)
        self._graphs = PieceGraphs(graphs) if graphs is not None and plan.piecewise else None
        self.compiled: Forward = program.forward
        """Without graphs of its own, so that a whole step can be captured around it."""
        with torch.inference_mode():
            if plan.mode is not CompilationMode.NONE:
                self.compiled = self._compile(program, ops.device)
            self._padding = self._step(max(plan.capture_sizes, default=0), 0)
            if self._graphs is not None:
                # The largest first, so that the others fit into the memory that it leaves.
                for size in reversed(plan.capture_sizes):
                    self.compiled(self._step(size, 1))
                    self.forward(self._step(size, 1))

    def forward(self, batch: ForwardBatch[Tensor]) -> Mapping[str, Tensor]:
        """Call it in inference mode, with contiguous tensors. Read the result before the next."""
        count = len(batch.token_ids)
        if self._graphs is None or (size := self._plan.padded(count)) is None:
            return self.compiled(batch)
        self._graphs.size = size
        try:
            outputs = self.compiled(self._pad(batch, size))
        finally:
            self._graphs.size = None
        return {n: out[:count] if self.outputs[n] == "token" else out for n, out in outputs.items()}

    def _pad(self, batch: ForwardBatch[Tensor], size: int) -> ForwardBatch[Tensor]:
        """At fixed addresses. The padding is what earlier steps left, so it is in range."""
        arrays = dict(batch.arrays)
        for name in self._per_token:
            fixed = self._padding.arrays[name]
            fixed[: len(arrays[name])] = arrays[name]
            arrays[name] = fixed[:size]
        return ForwardBatch(**arrays)

    def _compile(self, program: Program[Tensor], device: torch.device) -> Forward:
        # These take seconds to import.
        from torch._dynamo.exc import TorchDynamoException

        from tokenmill.backends.torch.compilation.inductor import Inductor
        from tokenmill.backends.torch.compilation.splitting import PiecewiseBackend
        from tokenmill.backends.torch.compilation.tracing import (
            GraphCompiler,
            trace_guarded,
            trace_once,
        )

        plan, started = self._plan, time.monotonic()
        inductor = Inductor(plan.config, device)
        backend: GraphCompiler
        if plan.mode is CompilationMode.VLLM_COMPILE:
            backend = PiecewiseBackend(plan, inductor.compile_piece, self._graphs, _TRACED_TOKENS)
        else:
            backend = functools.partial(
                inductor.compile_whole, CompileRange(1, plan.ranges[-1].end)
            )
        trace = trace_guarded if plan.mode is CompilationMode.STOCK_TORCH_COMPILE else trace_once
        forward = trace(program.forward, backend, _varying)
        try:
            forward(self._step(_TRACED_TOKENS, _TRACED_ROWS))
        except TorchDynamoException as error:
            cause = getattr(error, "inner_exception", error)
            raise ConfigError(
                f"compilation_config: mode {plan.mode} failed, and mode 0 would run without it: "
                f"{type(cause).__name__}: {cause}"
            ) from error
        logger.info(
            "Compiled %d graphs and loaded %d from the cache in %.1f s",
            inductor.num_compiled,
            inductor.num_loaded,
            time.monotonic() - started,
        )
        return forward


def _varying(batch: ForwardBatch[Tensor]) -> Iterator[tuple[Tensor, int]]:
    for tensor in batch.arrays.values():
        yield from ((tensor, axis) for axis in range(1 if tensor.ndim == 2 else tensor.ndim))


def _dummy_step(
    ops: TorchOps, inputs: Sequence[Input], tokens: int, rows: int
) -> ForwardBatch[Tensor]:
    """Two prompts that share the tokens, with every position in block 0.

    Positions wrap around, since a step may be longer than a model's table of them.
    """

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ops.device)

    def blank(given: Input) -> Tensor:
        count = shape.along(given.axis)
        if given.width:
            return torch.zeros((count, given.width), dtype=ops.dtype, device=ops.device)
        return ints(given.padding).repeat(count)

    half = (tokens + 1) // 2
    offsets = sorted({0, half, tokens})
    shape = Shape(tokens, len(offsets) - 1, rows, _TRACED_PATCHES)
    arrays = {given.name: blank(given) for given in (*ROW_INPUTS, *inputs)}
    arrays.update(
        positions=ints(*range(half), *range(tokens - half)) % BLOCK_SIZE,
        span_offsets=ints(*offsets),
        span_tables=ints(*range(shape.spans)),
        block_tables=ints(0).repeat(
            ops.num_groups, 3, max(half, ops.cross_length) // BLOCK_SIZE + 2
        ),
        logit_rows=ints(*range(tokens - rows, tokens)),
    )
    return ForwardBatch(**arrays)
