"""Linear layers: packed matrices with their biases and adapter slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import ProjectionSlots
from tokenmill.backends.cpu.program import Buffers, Program, Value
from tokenmill.backends.specs import Activation, Projection
from tokenmill.config.sections import AdapterLimits


class Product:
    """One matrix, which holds `parts` one after another, or if `gated` in pairs of outputs."""

    def __init__(
        self,
        matrix: _native.Matrix,
        parts: Sequence[Projection],
        limits: AdapterLimits,
        *,
        gated: bool = False,
    ) -> None:
        self.matrix = matrix
        self.bias = _joined_bias(parts)
        self.slots: list[ProjectionSlots] = []
        start = 0
        for part in parts:
            if limits.num_slots and part.origin:
                place = (0, start > 0) if gated else (start, False)
                self.slots.append(ProjectionSlots(part, limits, *place))
            start += part.weight.shape[0]


@dataclass(frozen=True)
class Linear:
    program: Program
    products: Sequence[Product]
    activation: Activation | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def __call__(self, x: Value, slots: Value) -> Value:
        """The tape picks the batch's slots by the kind of rows that `x` has."""
        out = Value(sum(product.matrix.outputs for product in self.products), x.per_token)
        # The instruction must not refer to its program, or the weights would wait for a collection.
        products = self.products
        finish = native_activation(self.activation), self.scale, self.soft_cap or 0.0

        def emit(tape: _native.Tape, at: Buffers) -> None:
            column = 0
            for product in products:
                deltas = [slots.native for slots in product.slots]
                tape.matmul(product.matrix, deltas, at[x], at[out], column, product.bias, *finish)
                column += product.matrix.outputs

        self.program.record([x], [out], emit)
        return out


def native_activation(name: Activation | None) -> _native.Activation:
    return _native.Activation[(name or "none").upper()]


def _joined_bias(parts: Sequence[Projection]) -> Floats | None:
    if not any(part.bias for part in parts):
        return None
    return np.concatenate(
        [
            part.bias.read_float32() if part.bias else np.zeros(part.weight.shape[0], np.float32)
            for part in parts
        ]
    )
