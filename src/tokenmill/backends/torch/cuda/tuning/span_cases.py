"""The cases of the ops that keep something between steps: in the paged cache, or as a state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, STATE_SOURCES, STATE_TARGETS, ForwardBatch
from tokenmill.backends.ops import Sight
from tokenmill.backends.torch import cross_attention as reference_cross
from tokenmill.backends.torch import ops as reference_ops
from tokenmill.backends.torch.cache import head_dim_of, write_slots
from tokenmill.backends.torch.cuda.kernels.attention.cross import write_cache as device_write
from tokenmill.backends.torch.cuda.kernels.short_conv import short_conv as device_conv
from tokenmill.backends.torch.cuda.tuning.case import Case, Reference, Trial
from tokenmill.backends.torch.cuda.tuning.layer_cases import random_deltas
from tokenmill.backends.torch.cuda.tuning.steps import Step, random_cells, steps, whole_steps
from tokenmill.backends.torch.kernels import Attention, Kernels, LatentAttention, Norm
from tokenmill.backends.torch.latent_attention import HeadMatrices
from tokenmill.backends.torch.recurrence import Recurrence
from tokenmill.config.sections import BLOCK_SIZE

if TYPE_CHECKING:
    from tokenmill.backends.torch.cuda.ops import TritonKernels

_MOST_SCANNED = 32
"""Rows. The scan is one kernel for any count, and its reference takes a token at a time."""
_CROSS_BLOCKS = 61
_INT8_TOLERANCE = 2**-4
"""A rounding before a number is stored can move its code by one."""
_ATTENTION_TOLERANCES = {torch.bfloat16: 2**-5}
"""By the cache's type. It has no trained outliers, and must show a long context's lost block."""


def attention(
    trial: Trial,
    self: "TritonKernels",
    qkv: Tensor,
    angles: Tensor | None,
    batch: ForwardBatch[Tensor],
    cache: Tensor,
    layer: Attention,
) -> Iterator[Case]:
    spec, sight = layer.spec, layer.sight or Sight()
    # This keeps scores near 1. Among large ones, a rounding would change which key wins.
    size = (spec.scale * spec.head_dim**0.5) ** -0.5

    def case(step: Step) -> Case:
        def gain(norm: Norm | None) -> Norm | None:
            return norm and norm._replace(weight=size * (1 + own.random(spec.head_dim) / 4))

        own, at = step.trial, step.positions
        normed = layer._replace(query_norm=gain(layer.query_norm), key_norm=gain(layer.key_norm))
        bounds = {}
        if sight.begins:
            bounds[sight.begins.name] = at - at % 150
        if sight.ends:  # Ranges of 8, of which the first span's first token begins a plain one.
            since = at - step.spans[0].start
            bounds[sight.ends.name] = np.where(since // 8 % 2, at - since % 8 + 8, 0)
        x, spans = own.like(qkv, size), step.batch(layer.group, **bounds)
        turns = None if angles is None else _angles(own, angles)
        made = _of_kernels(
            self,
            step,
            step.cache(cache, size),
            lambda kernels, pool: kernels.attention(x, turns, spans, pool, normed),
            step.written,
        )
        return made._replace(tolerance=_ATTENTION_TOLERANCES.get(cache.dtype, made.tolerance))

    return map(case, steps(trial) if spec.causal and not sight.ahead else whole_steps(trial))


def latent_attention(
    trial: Trial,
    self: Kernels,
    queries: Tensor,
    latents: Tensor,
    angles: Tensor,
    batch: ForwardBatch[Tensor],
    cache: Tensor,
    layer: LatentAttention,
) -> Iterator[Case]:
    def case(step: Step) -> Case:
        def adapted(heads: HeadMatrices) -> HeadMatrices:
            if heads.down is None or heads.up is None:
                return heads
            return HeadMatrices(heads.weights, *random_deltas(own, heads.down, heads.up, 0.3))

        own, latent_dim = step.trial, len(layer.norm.weight)
        with_deltas = layer._replace(keys=adapted(layer.keys), values=adapted(layer.values))
        inputs = own.like(queries), own.like(latents), _angles(own, angles)
        owners = np.searchsorted(step.offsets, np.arange(trial.rows), "right")
        spans = step.batch(layer.group, lora_slots=np.where(owners % 2, 0, NONE))
        return _of_kernels(
            self,
            step,
            step.cache(cache, latent_dim=latent_dim),
            lambda kernels, pool: kernels.latent_attention(*inputs, spans, pool, with_deltas),
            partial(step.written, latent_dim=latent_dim),
        )

    return map(case, steps(trial))


def cross_attention(
    trial: Trial,
    self: Kernels,
    queries: Tensor,
    batch: ForwardBatch[Tensor],
    cache: Tensor,
    group: int,
    scale: float,
    length: int,
) -> Iterator[Case]:
    def case(step: Step) -> Case:
        filled = cache.new_empty(2, _CROSS_BLOCKS, *cache.shape[2:])
        slots = torch.arange(_CROSS_BLOCKS * BLOCK_SIZE, device=trial.place)
        write_slots(filled, slots, random_cells(step.trial, len(slots), cache))
        shape = step.shape.spans, trial.limits.table_width
        tables = np.random.default_rng(0).integers(_CROSS_BLOCKS, size=shape)
        spans = step.batch(group, block_tables=np.stack([tables] * (group + 1)))
        x = step.trial.like(queries, (scale * head_dim_of(cache) ** 0.5) ** -1)
        return _of_kernels(
            self,
            step,
            filled,
            lambda kernels, pool: kernels.cross_attention(x, spans, pool, group, scale, length),
        )

    return map(case, steps(trial))


def write_cache(
    trial: Trial,
    cache: Tensor,
    kv: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
) -> Iterator[Case]:
    def case(step: Step) -> Case:
        x, spans = step.trial.like(kv), _spans(step.batch(group))

        def run(is_reference: bool, pool: Tensor) -> Tensor:
            (reference_cross.write_cache if is_reference else device_write)(pool, x, *spans, group)
            return x

        return _of_sides(step, step.cache(cache), run, step.written)

    return map(case, whole_steps(trial))


def short_conv(
    trial: Trial,
    out: Tensor,
    gated: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    first: int,
    count: int,
) -> Iterator[Case]:
    def case(step: Step) -> Case:
        x, spans = step.trial.like(gated), _spans(step.batch(group))

        def run(is_reference: bool, pool: Tensor) -> Tensor:
            y = x.new_empty(trial.rows, out.shape[1])
            convolve = reference_ops.short_conv if is_reference else device_conv
            convolve(y, x, weight, bias, pool, *spans, group, first, count)
            return y[:, first : first + count]

        return _of_sides(step, step.cache(cache), run, step.written)

    return map(case, steps(trial))


def recurrence(
    trial: Trial,
    self: Kernels,
    x: Tensor,
    batch: ForwardBatch[Tensor],
    slots: Tensor,
    layer: Recurrence,
) -> Iterator[Case]:
    spec, alone = layer.spec, layer._replace(offset=16)
    history = (layer.conv_weight.shape[1] - 1) * spec.num_channels
    width = alone.offset + spec.num_heads * spec.key_dim * spec.value_dim + history

    def case(step: Step) -> Case:
        sources, targets = np.full(step.shape.spans, NONE), np.full(trial.rows, NONE)
        for slot, span in enumerate(step.spans):
            sources[slot] = slot if span.start else NONE
            targets[step.offsets[slot + 1] - 1] = slot
        spans = step.batch(0, **{STATE_SOURCES.name: sources, STATE_TARGETS.name: targets})
        rows, states = step.trial.like(x), step.trial.random(len(step.spans), width + -width % 16)
        return _of_kernels(
            self, step, states, lambda kernels, own: kernels.recurrence(rows, spans, own, alone)
        )

    return map(case, steps(trial) if trial.rows <= _MOST_SCANNED else ())


def _of_kernels(
    kernels: Kernels,
    step: Step,
    kept: Tensor,
    run: Callable[[Kernels, Tensor], Tensor],
    decode: Callable[[Tensor], Tensor] = lambda kept: kept,
) -> Case:
    sides = kernels, Reference()
    return _of_sides(step, kept, lambda is_reference, own: run(sides[is_reference], own), decode)


def _of_sides(
    step: Step,
    kept: Tensor,
    run: Callable[[bool, Tensor], Tensor],
    decode: Callable[[Tensor], Tensor],
) -> Case:
    """Each side gets its own copy of `kept`, and what `decode` makes of that is compared too."""

    def side(is_reference: bool, own: Tensor) -> tuple[Tensor, Tensor]:
        return run(is_reference, own)[: step.tokens], own

    return Case(
        partial(side, False, kept),
        partial(side, True, kept.clone()),
        _INT8_TOLERANCE if kept.dtype == torch.int8 else None,
        step.label,
        step.shared_rows,
        lambda results: {"its output": results[0], "what it stores": decode(results[1])},
    )


def _angles(trial: Trial, like: Tensor) -> Tensor:
    angles = 3 * trial.random(trial.rows, like.shape[1] // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(like.dtype)


def _spans(batch: ForwardBatch[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
