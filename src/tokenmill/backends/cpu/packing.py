"""Reads stored tensors into packed matrices."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import Floats, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import FLOAT_FORMATS, WORDS, Encoding, choose_encoding
from tokenmill.backends.cpu.memory import Arena
from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.config.sections import BackendConfig

_Weights = FloatArray | QuantizedMatrix


class Product(NamedTuple):
    matrix: _native.Matrix
    input_order: Ints | None = None
    """The matrix's column j multiplies input `input_order[j]`."""


class Packer:
    def __init__(self, device: _native.Device, config: BackendConfig, instruction_set: str) -> None:
        self._device = device
        self._config = config
        self._instruction_set = instruction_set
        self._tables: dict[str, _native.Matrix] = {}
        self.arena = Arena()
        self.weights_by_encoding: Counter[Encoding] = Counter()

    def table(self, tensor: StoredTensor) -> _native.Matrix:
        """An embedding or a head; one tensor is packed once."""
        if tensor.name not in self._tables:
            weights = tensor.read()
            if _order(weights) is not None:
                weights = tensor.read_float32()
            encoding = self._encoding(weights, is_table=True)
            self._tables[tensor.name] = self._pack(encoding, [weights]).matrix
        return self._tables[tensor.name]

    def side_by_side(self, parts: Sequence[StoredTensor]) -> list[Product]:
        """As few matrices as the parts' encodings and sizes allow."""
        runs: list[list[_Weights]] = []
        for weights in (part.read() for part in parts):
            last = runs[-1][-1] if runs else None
            if (
                last is None
                or _shape(last)[0] % _native.ROW_ALIGNMENT
                or not self._alike(last, weights)
            ):
                runs.append([])
            runs[-1].append(weights)
        return [self._pack(self._encoding(run[0]), run) for run in runs]

    def gated(self, gate: StoredTensor, up: StoredTensor) -> Product:
        pair = gate.read(), up.read()
        if self._alike(*pair):
            return self._pack(self._encoding(pair[0]), pair, gated=True)
        # They share each panel, so both take a form that holds either.
        return self._pack(WORDS, [gate.read_float32(), up.read_float32()], gated=True)

    def _encoding(self, weights: _Weights, is_table: bool = False) -> Encoding:
        return choose_encoding(weights, self._config, self._instruction_set, is_table=is_table)

    def _alike(self, a: _Weights, b: _Weights) -> bool:
        first, second = (None if (order := _order(w)) is None else order.tobytes() for w in (a, b))
        return self._encoding(a) == self._encoding(b) and first == second

    def _pack(self, encoding: Encoding, parts: Sequence[_Weights], gated: bool = False) -> Product:
        inputs = _shape(parts[0])[1]
        starts = [0, *itertools.accumulate(_shape(part)[0] for part in parts)]
        self.weights_by_encoding[encoding] += starts[-1] * inputs
        matrix = _native.Matrix(
            self._device,
            encoding.format,
            starts[1] if gated else starts[-1],
            inputs,
            encoding.group,
            encoding.has_offsets,
            gated,
            self._input_scales(parts, inputs) if encoding.balanced else None,
            self.arena.allocate,
        )
        for part, start in zip(parts, starts, strict=False):
            place = (0, start > 0) if gated else (start, False)
            if isinstance(part, QuantizedMatrix):
                matrix.pack_codes(part.codes, part.scales, part.offsets, part.bits, *place)
            else:
                matrix.pack_floats(part.view(np.uint8), FLOAT_FORMATS[part.dtype.name], *place)
        return Product(matrix, _order(parts[0]))

    def _input_scales(self, parts: Sequence[_Weights], inputs: int) -> Floats:
        """The typical size of each input's weights, relative to the others'.

        Training gives small weights to the inputs that run large. Dividing the size out of the
        weights and into the activations evens out both, so both round better, with no calibration.
        """
        shares = np.zeros((16, inputs + -inputs % _native.ROW_ALIGNMENT), np.float32)
        for part in parts:
            assert not isinstance(part, QuantizedMatrix)
            source_format = FLOAT_FORMATS[part.dtype.name]
            self._device.add_input_shares(part.view(np.uint8), source_format, inputs, shares)
        totals = shares.sum(axis=0)[:inputs]
        relative = totals / (totals.mean() or 1)
        return np.sqrt(relative.clip(2.0**-10, 2.0**10)).astype(np.float32)


def _shape(weights: _Weights) -> tuple[int, ...]:
    return (weights.codes if isinstance(weights, QuantizedMatrix) else weights).shape


def _order(weights: _Weights) -> Ints | None:
    return weights.column_order if isinstance(weights, QuantizedMatrix) else None
