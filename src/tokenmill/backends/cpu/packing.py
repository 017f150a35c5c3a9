"""Reads stored tensors into packed matrices."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import FLOAT_FORMATS, Encoding, choose_encoding
from tokenmill.backends.cpu.memory import Arena
from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.config.sections import BackendConfig

_Weights = FloatArray | QuantizedMatrix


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
            encoding = self._encoding(weights, is_table=True)
            self._tables[tensor.name] = self._stack(encoding, [weights])
        return self._tables[tensor.name]

    def side_by_side(self, parts: Sequence[StoredTensor]) -> list[_native.Matrix]:
        """As few matrices as the parts' encodings and sizes allow."""
        loaded = [part.read() for part in parts]
        if any(part.shape[0] % _native.ROW_ALIGNMENT for part in parts[:-1]):
            return [self._stack(self._encoding(weights), [weights]) for weights in loaded]
        runs = itertools.groupby(loaded, self._encoding)
        return [self._stack(encoding, list(run)) for encoding, run in runs]

    def gated(self, gate: StoredTensor, up: StoredTensor) -> _native.Matrix:
        pair = [gate.read(), up.read()]
        encoding = self._encoding(pair[0])
        if encoding != self._encoding(pair[1]):  # they share a panel, so both become 16-bit
            pair = [gate.read_float32(), up.read_float32()]
            encoding = Encoding(_native.Format.INT16, 256)
        matrix = self._allocate(encoding, *gate.shape, gated=True)
        _fill(matrix, pair[0], 0, up=False)
        _fill(matrix, pair[1], 0, up=True)
        return matrix

    def _encoding(self, weights: _Weights, is_table: bool = False) -> Encoding:
        return choose_encoding(weights, self._config, self._instruction_set, is_table=is_table)

    def _stack(self, encoding: Encoding, parts: Sequence[_Weights]) -> _native.Matrix:
        shapes = [(p.codes if isinstance(p, QuantizedMatrix) else p).shape for p in parts]
        starts = [0, *itertools.accumulate(shape[0] for shape in shapes)]
        matrix = self._allocate(encoding, starts[-1], shapes[0][1], gated=False)
        for weights, start in zip(parts, starts, strict=False):
            _fill(matrix, weights, start, up=False)
        return matrix

    def _allocate(self, encoding: Encoding, *shape: int, gated: bool) -> _native.Matrix:
        outputs, inputs = shape
        self.weights_by_encoding[encoding] += outputs * inputs << gated
        return _native.Matrix(
            self._device,
            encoding.format,
            outputs,
            inputs,
            encoding.group,
            encoding.has_offsets,
            gated,
            self.arena.allocate,
        )


def _fill(matrix: _native.Matrix, weights: _Weights, first_output: int, *, up: bool) -> None:
    if isinstance(weights, QuantizedMatrix):
        matrix.pack_codes(
            weights.codes, weights.scales, weights.offsets, weights.bits, first_output, up
        )
    else:
        source_format = FLOAT_FORMATS[weights.dtype.name]
        matrix.pack_floats(weights.view(np.uint8), source_format, first_output, up)
