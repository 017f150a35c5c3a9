"""The cases of the ops that keep nothing, but need more than random rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenmill.backends.ops import Activation
from tokenmill.backends.torch import rows as reference_rows
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.cuda.kernels.pooling import pool as device_pool
from tokenmill.backends.torch.cuda.tuning.case import SHARED_ROWS, Case, Reference, Trial
from tokenmill.backends.torch.cuda.tuning.fp8_cases import (
    FP8_CHAIN_TOLERANCE,
    exact_in_fp8,
    has_fp8,
)
from tokenmill.backends.torch.cuda.tuning.steps import whole_steps
from tokenmill.backends.torch.experts import Mixture, Router, route
from tokenmill.backends.torch.kernels import Matmul, Norm

if TYPE_CHECKING:
    from tokenmill.backends.torch.cuda.ops import TritonKernels


def product_norm_gated(
    trial: Trial,
    self: "TritonKernels",
    x: Tensor,
    residual: Tensor,
    first: Matmul,
    norm: Norm,
    scale: float,
    second: Matmul,
    activation: Activation,
) -> Iterator[Case]:
    enough = dataclasses.replace(trial, rows=max(trial.rows, SHARED_ROWS))
    x, residual, in_fp8 = enough.like(x), enough.like(residual), has_fp8([first, second])
    if in_fp8:
        # The second matmul's inputs are made to fall on codes too. Otherwise the two sides would
        # round them differently, and with trained weights differ by a third of a row's largest.
        x, signs = exact_in_fp8(x), enough.random(1, len(norm.weight))[0].sign()
        parts = x[:SHARED_ROWS], x[SHARED_ROWS:]  # So the first rows' bits are always the same.
        update = scale * torch.cat([Reference().matmul(part, first) for part in parts]).float()
        size = (update.abs().amax(dim=1, keepdim=True) / 2).clamp(min=1)
        residual = (size * exact_in_fp8(residual) - update).to(x.dtype)
        norm = norm._replace(weight=signs)
    inputs = x[: trial.rows], residual[: trial.rows], first, norm, scale, second, activation
    yield Case(
        lambda: self.product_norm_gated(*inputs),
        lambda: Reference().product_norm_gated(*inputs),
        FP8_CHAIN_TOLERANCE if in_fp8 else None,
        shared_rows=SHARED_ROWS,
    )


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
        lambda: self.mixture(*inputs),
        lambda: Reference().mixture(*inputs),
        FP8_CHAIN_TOLERANCE if has_fp8(mixture) else None,
        shared_rows=SHARED_ROWS,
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
