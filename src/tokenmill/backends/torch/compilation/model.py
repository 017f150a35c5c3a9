"""A model's `forward`, compiled and captured as a plan says. Nothing is left for serving."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, ForwardBatch
from tokenmill.backends.ops import Model
from tokenmill.backends.torch.compilation.graphs import GraphPool, PieceGraphs
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.config.compilation import CompilationMode, CompilationPlan, CompileRange
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)

Forward = Callable[[ForwardBatch[Tensor], Tensor | None], Tensor]

_TRACED_TOKENS, _TRACED_ROWS = 64, 7
"""Unlike each other and every other length in the traced batch, so that a piece can tell."""


class CompiledModel:
    """Make it once the caches are allocated, and before they are used: it writes to block 0."""

    def __init__(
        self,
        model: Model[Tensor],
        plan: CompilationPlan,
        ops: TorchOps,
        graphs: GraphPool | None = None,
    ) -> None:
        self._plan = plan
        self._step = functools.partial(_dummy_step, ops, model.input_width)
        self._graphs = PieceGraphs(graphs) if graphs is not None and plan.piecewise else None
        self.compiled: Forward = model.forward
        """Without graphs of its own, so that a whole step can be captured around it."""
        with torch.inference_mode():
            if plan.mode is not CompilationMode.NONE:
                self.compiled = self._compile(model, ops.device)
            self._padding = self._step(max(plan.capture_sizes, default=0), 0)
            if self._graphs is not None:
                # The largest first, so that the others fit into the memory that it leaves.
                for size in reversed(plan.capture_sizes):
                    self.compiled(*self._step(size, 1))
                    self.forward(*self._step(size, 1))

    def forward(self, batch: ForwardBatch[Tensor], hidden: Tensor | None) -> Tensor:
        """Call it in inference mode, with contiguous tensors. Read the result before the next."""
        count = len(batch.token_ids)
        if self._graphs is None or (size := self._plan.padded(count)) is None:
            return self.compiled(batch, hidden)
        self._graphs.size = size
        try:
            # There are no more logit rows than tokens, so this cuts off only padding.
            return self.compiled(*self._pad(batch, hidden, size))[:count]
        finally:
            self._graphs.size = None

    def _pad(
        self, batch: ForwardBatch[Tensor], hidden: Tensor | None, size: int
    ) -> tuple[ForwardBatch[Tensor], Tensor | None]:
        """At fixed addresses. The padding is what earlier steps left, so it is in range."""

        def placed(values: Tensor, buffer: Tensor) -> Tensor:
            buffer[: len(values)] = values
            return buffer[:size]

        fixed, fixed_hidden = self._padding
        batch = dataclasses.replace(
            batch,
            token_ids=placed(batch.token_ids, fixed.token_ids),
            positions=placed(batch.positions, fixed.positions),
            token_types=placed(batch.token_types, fixed.token_types),
            token_slots=placed(batch.token_slots, fixed.token_slots),
        )
        if hidden is None or fixed_hidden is None:
            return batch, None
        return batch, placed(hidden, fixed_hidden)

    def _compile(self, model: Model[Tensor], device: torch.device) -> Forward:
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
        forward = trace(model.forward, backend, _varying)
        try:
            forward(*self._step(_TRACED_TOKENS, _TRACED_ROWS))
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


def _varying(batch: ForwardBatch[Tensor], hidden: Tensor | None) -> Iterator[tuple[Tensor, int]]:
    for field in dataclasses.fields(batch):
        tensor = getattr(batch, field.name)
        yield from ((tensor, axis) for axis in range(tensor.ndim))
    if hidden is not None:
        yield hidden, 0


def _dummy_step(
    ops: TorchOps, input_width: int, tokens: int, rows: int
) -> tuple[ForwardBatch[Tensor], Tensor | None]:
    """Two prompts that share the tokens, with every position in block 0.

    Positions wrap around, since a step may be longer than a model's table of them.
    """

    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ops.device)

    half = (tokens + 1) // 2
    offsets = sorted({0, half, tokens})
    table_shape = (ops.num_groups, 3, half // BLOCK_SIZE + 2)
    batch = ForwardBatch(
        token_ids=ints(0).repeat(tokens),
        positions=ints(*range(half), *range(tokens - half)) % BLOCK_SIZE,
        token_types=ints(0).repeat(tokens),
        token_slots=ints(NONE).repeat(tokens),
        span_offsets=ints(*offsets),
        span_tables=ints(*range(len(offsets) - 1)),
        block_tables=ints(0).repeat(table_shape),
        logit_rows=ints(*range(tokens - rows, tokens)),
        logit_slots=ints(NONE).repeat(rows),
    )
    hidden = torch.zeros((tokens, input_width), dtype=ops.dtype, device=ops.device)
    return batch, hidden if input_width else None
