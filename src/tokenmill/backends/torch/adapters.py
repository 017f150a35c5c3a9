"""Preallocated LoRA slots. Loading an adapter moves no tensor, so captured graphs stay valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.ops import Projection
from tokenmill.config.sections import AdapterLimits
from tokenmill.messages.adapter import Adapter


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
        self._reserved: list[tuple[Projection, Slots]] = []

    def reserve(self, projection: Projection) -> Slots | None:
        """None if no adapter can change the projection."""
        if not self._shape[0] or projection.origin is None:
            return None
        outputs, inputs = projection.weight.shape
        slots = Slots(self._zeros(inputs), self._zeros(outputs))
        self._reserved.append((projection, slots))
        return slots

    def load(self, slot: int, adapter: Adapter) -> None:
        for projection, (down, up) in self._reserved:
            down[slot] = 0
            up[slot] = 0
            if (delta := projection.delta_in(adapter)) is not None:
                rank = len(delta.down)
                down[slot, :rank] = torch.tensor(delta.down)
                up[slot, :rank] = torch.tensor(delta.up).T

    def _zeros(self, width: int) -> Tensor:
        return torch.zeros((*self._shape, width), dtype=self._dtype, device=self._device)
