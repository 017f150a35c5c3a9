"""Preallocated room for the deltas of adapters."""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Array, Floats, ForwardBatch
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import padded, reserve
from tokenmill.backends.ops import Projection
from tokenmill.config.sections import AdapterLimits
from tokenmill.messages.adapter import TOKEN_EMBEDDING, Adapter, Delta

_Number = TypeVar("_Number", bound=np.generic)
_STRIP = _native.ROW_ALIGNMENT


class ProjectionSlots:
    """Every slot's delta for one projection, laid out as `DeltaSlots` in csrc/kernels.h."""

    def __init__(
        self, projection: Projection, limits: AdapterLimits, first_output: int, is_up: bool
    ) -> None:
        outputs, inputs = projection.weight.shape
        shape = limits.num_slots, padded(limits.max_rank)
        self._projection = projection
        self._ranks = np.zeros(limits.num_slots, np.int32)
        self._gains = np.zeros(shape, np.float32)
        self._down = _zeros((*shape, inputs), np.uint16)
        self._up = _zeros((*shape, padded(outputs)), np.uint16)
        self.native = _native.DeltaSlots(
            first_output, is_up, outputs, self._ranks, self._gains, self._down, self._up
        )

    def load(self, slot: int, adapter: Adapter) -> None:
        self._ranks[slot] = 0
        delta = self._projection.delta_in(adapter)
        if delta is None:
            return
        rank, room = len(delta.down), self._gains.shape[1]
        if rank > room:
            raise ValueError(f"a delta of rank {rank} does not fit a slot of rank {room}")
        down_units, up_units = _units(delta.down, axis=1), _units(delta.up, axis=0)
        self._gains[slot] = 0
        self._gains[slot, :rank] = down_units.ravel() * up_units.ravel()
        rank += -rank % _native.RANK_ALIGNMENT
        _write_strips(self._down[slot], delta.down / down_units, delta.down.shape[1])
        _write_strips(self._up[slot], delta.up / up_units, rank)
        self._ranks[slot] = rank


class EmbeddingSlots:
    """Every slot's delta for the token embedding. It is one row a token, so NumPy computes it."""

    def __init__(self, scale: float) -> None:
        self._scale = np.float32(scale)
        self._deltas: dict[int, Delta] = {}

    def load(self, slot: int, adapter: Adapter) -> None:
        self._deltas.pop(slot, None)
        if (delta := adapter.deltas.get(TOKEN_EMBEDDING)) is not None:
            self._deltas[slot] = Delta(delta.down, np.asfortranarray(delta.up * self._scale))

    def write(self, out: Floats, batch: ForwardBatch[Array]) -> None:
        out[:] = 0
        for slot, (down, up) in self._deltas.items():
            rows = np.flatnonzero(batch.lora_slots == slot)
            if len(rows):
                # Summed in order of rank: a matmul's order would depend on the number of rows.
                factors = down[:, batch.token_ids[rows].astype(np.intp), None]
                out[rows] = sum(
                    factor * column for factor, column in zip(factors, up.T, strict=True)
                )


def _zeros(shape: tuple[int, ...], dtype: type[_Number]) -> NDArray[_Number]:
    return reserve(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _units(weights: Floats, axis: int) -> Floats:
    """Powers of two that bring each rank's weights well within the range of a float16."""
    _, exponents = np.frexp(np.abs(weights).max(axis, keepdims=True))
    units: Floats = np.ldexp(np.float32(1), np.maximum(exponents - 10, -100))
    return units


def _write_strips(slot: NDArray[np.uint16], weights: Floats, columns: int) -> None:
    halves = np.zeros((padded(len(weights)), columns), np.float16)
    halves[: len(weights), : weights.shape[1]] = weights
    strips = halves.view(np.uint16).reshape(-1, _STRIP, columns).transpose(0, 2, 1)
    slot.reshape(-1)[: strips.size].reshape(strips.shape)[:] = strips
