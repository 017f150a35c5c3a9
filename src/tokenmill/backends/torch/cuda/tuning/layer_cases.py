"""The cases of the ops that keep nothing, but need more than random rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenmill.backends.torch import rows as reference_rows
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.cuda.kernels.pooling import pool as device_pool
from tokenmill.backends.torch.cuda.tuning.case import SHARED_ROWS, Case, Reference, Trial
from tokenmill.backends.torch.cuda.tuning.fp8_cases import CHAINED_TOLERANCE, has_fp8
from tokenmill.backends.torch.cuda.tuning.steps import whole_steps
from tokenmill.backends.torch.experts import Mixture, Router, route

if TYPE_CHECKING:
    from tokenmill.backends.torch.cuda.ops import TritonKernels


def add_deltas(
    trial: Trial,
    self: "TritonKernels",
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    deltas: Sequence[tuple[int, Slots]],
) -> Iterator[Case]:
    filled = [(start, random_deltas(trial, *empty)) for start, empty in deltas]
    # Every slot in turn, and then none.
    turns = torch.arange(1, trial.rows + 1, dtype=slots.dtype, device=trial.place)
    inputs, outputs = (trial.like(x), turns % (len(deltas[0][1].up) + 1) - 1, filled), trial.like(y)
    before = outputs.clone()
    yield Case(
        lambda: self.add_deltas(outputs, *inputs),
        lambda: Reference().add_deltas(before, *inputs),
        shared_rows=SHARED_ROWS,
    )


def random_deltas(trial: Trial, down: Tensor, up: Tensor, size: float = 1.0) -> Slots:
    """Adapters whose deltas are `size` times their inputs. At start-up the slots hold zeros."""

    def like(matrices: Tensor, deviation: float) -> Tensor:
        numbers = trial.random(matrices.numel()).view(matrices.shape)
        return (numbers * deviation).to(matrices.dtype)

    return Slots(like(down, down.shape[-1] ** -0.5), like(up, size * up.shape[-2] ** -0.5))


def mixture(
    trial: Trial, self: "TritonKernels", x: Tensor, router_input: Tensor, mixture: Mixture
) -> Iterator[Case]:
    inputs = trial.like(x), _clear_choices(trial, router_input, mixture.router), mixture
    yield Case(
        lambda: self.mixture(*inputs), lambda: Reference().mixture(*inputs), CHAINED_TOLERANCE if has_fp8(mixture) else None, shared_rows=SHARED_ROWS
    )


def _clear_choices(trial: Trial, like: Tensor, router: Router) -> Tensor:
    """Random rows that are not near a tie, where a rounding would choose another expert."""

    def chosen(rows: Tensor) -> Tensor:
        return route(rows, router)[1].sort(dim=1).values

    enough = dataclasses.replace(trial, rows=max(trial.rows, SHARED_ROWS), seed=trial.seed + 1)
    x = enough.like(like)
    nudges = [enough.like(x.float(), 2e-3) for _ in range(2)]
    nearby = torch.stack([chosen(x + sign * nudge) for nudge in nudges for sign in (1, -1)])
    is_clear = (nearby == chosen(x)).all(dim=2).all(dim=0)
    return torch.where(is_clear[:, None], x, x[is_clear.int().argmax()])[: trial.rows]


def pool(trial: Trial, x: Tensor, rows: Tensor, positions: Tensor, mean: bool) -> Iterator[Case]:
    (step,) = whole_steps(trial)
    batch = step.batch(0, logit_rows=step.offsets[1 : len(step.spans) + 1] - 1)
    inputs = trial.like(x), batch.logit_rows, batch.positions
    yield Case(
        lambda: device_pool(*inputs, mean),
        lambda: reference_rows.pool(*inputs, "mean" if mean else "max"),
        shared_rows=min(step.shared_rows, 1),
    )
