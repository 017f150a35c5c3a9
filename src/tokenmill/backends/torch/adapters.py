"""Preallocated LoRA slots. Loading an adapter moves no tensor, so captured graphs stay valid."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.ops import Projection
from tokenmill.config.sections import AdapterLimits
from tokenmill.messages.adapter import TOKEN_EMBEDDING, Adapter, Delta


class Slots(NamedTuple):
    """One projection's deltas: slot `s` adds `x @ down[s].T @ up[s]`. Unused ranks are zero."""

    down: Tensor
    """[slots, rank, inputs]"""
    up: Tensor
    """[slots, rank, outputs]"""


class AdapterSlots:
    def __init__(self, limits: AdapterLimits, dtype: torch.dtype, device: torch.device) -> None:
        self._shape = limits.num_slots, limits.max_rank
        self._dtype = dtype
        self._device = device
        self._reserved: list[tuple[Callable[[Adapter], Delta | None], Slots]] = []

    def reserve(self, projection: Projection) -> Slots | None:
        """None if no adapter can change the projection."""
        if projection.origin is None:
            return None
        outputs, inputs = projection.weight.shape
        return self._reserve(projection.delta_in, inputs, outputs)

    def reserve_heads(self, heads: Sequence[Projection]) -> Slots | None:
        """For projections of one shape, with an axis for them after that of the slots."""
        if not self._shape[0] or all(head.origin is None for head in heads):
            return None
        up, down = (
            torch.stack([self._zeros(n)] * len(heads), dim=1) for n in heads[0].weight.shape
        )
        for index, head in enumerate(heads):
            self._reserved.append((head.delta_in, Slots(down[:, index], up[:, index])))
        return Slots(down, up)

    def reserve_embedding(self, vocab_size: int, width: int) -> Slots | None:
        return self._reserve(lambda adapter: adapter.deltas.get(TOKEN_EMBEDDING), vocab_size, width)

    def load(self, slot: int, adapter: Adapter) -> None:
        for delta_in, (down, up) in self._reserved:
            down[slot] = 0
            up[slot] = 0
            if (delta := delta_in(adapter)) is not None:
                rank = len(delta.down)
                down[slot, :rank] = torch.tensor(delta.down)
                up[slot, :rank] = torch.tensor(delta.up).T

    def _reserve(
        self, delta_in: Callable[[Adapter], Delta | None], inputs: int, outputs: int
    ) -> Slots | None:
        if not self._shape[0]:
            return None
        slots = Slots(self._zeros(inputs), self._zeros(outputs))
        self._reserved.append((delta_in, slots))
        return slots

    def _zeros(self, width: int) -> Tensor:
        return torch.zeros((*self._shape, width), dtype=self._dtype, device=self._device)
