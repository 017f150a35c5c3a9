"""Reads stored tensors into packed matrices."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import FLOAT_FORMATS, WORDS, Encoding, Role, choose_encoding
from tokenmill.backends.cpu.memory import Arena, padded
from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import CheckpointError

logger = logging.getLogger(__name__)

_BALANCE = 1.25
"""The power of an input's RMS weight that is moved. 1 to 1.4 did best on SmolLM2-135M and 360M."""


@dataclass(frozen=True)
class _Part:
    name: str
    weights: FloatArray | QuantizedMatrix
    encoding: Encoding
    shape: tuple[int, ...]

    @property
    def input_order(self) -> Ints | None:
        return self.weights.column_order if isinstance(self.weights, QuantizedMatrix) else None

    def can_join(self, other: "_Part") -> bool:
        orders = {
            None if (o := part.input_order) is None else o.tobytes() for part in (self, other)
        }
        return self.encoding == other.encoding and len(orders) == 1


class Packer:
    def __init__(self, device: _native.Device, config: BackendConfig, instruction_set: str) -> None:
        self._device = device
        self._config = config
        self._instruction_set = instruction_set
        self._tables: dict[str, _native.Matrix] = {}
        self._has_warned = False
        self.arena = Arena()
        self.weights_by_encoding: Counter[Encoding] = Counter()

    def table(self, tensor: StoredTensor) -> _native.Matrix:
        """An embedding or a head; one tensor is packed once."""
        if tensor.name not in self._tables:
            part = self._read(tensor, "table")
            plain = part if part.input_order is None else _as_words(tensor)
            self._tables[tensor.name] = self._pack([plain])
        return self._tables[tensor.name]

    def exact(self, tensor: StoredTensor) -> _native.Matrix:
        """A small matrix, as it is stored. It does not count among the model's encodings."""
        weights = tensor.read()
        floats = weights.dequantize() if isinstance(weights, QuantizedMatrix) else weights
        encoding = Encoding(FLOAT_FORMATS[floats.dtype.name])
        return self._pack([_Part(tensor.name, floats, encoding, tensor.shape)], counted=False)

    def sensitive(self, tensor: StoredTensor) -> _native.Matrix:
        return self._pack([self._read(tensor, "sensitive")])

    def side_by_side(
        self, tensors: Sequence[StoredTensor], *, last_is_sensitive: bool
    ) -> list[tuple[_native.Matrix, slice]]:
        """As few matrices as the parts' encodings and sizes allow, with the parts in each."""
        parts = [self._read(tensor) for tensor in tensors[:-1]]
        parts.append(self._read(tensors[-1], "sensitive" if last_is_sensitive else "plain"))
        cuts = [
            index
            for index, (last, part) in enumerate(itertools.pairwise(parts), 1)
            if last.shape[0] % _native.ROW_ALIGNMENT or not last.can_join(part)
        ]
        runs = itertools.starmap(slice, itertools.pairwise([0, *cuts, len(parts)]))
        return [(self._pack(parts[run]), run) for run in runs]

    def gated(self, gate: StoredTensor, up: StoredTensor) -> _native.Matrix:
        pair = self._read(gate), self._read(up)
        if not pair[0].can_join(pair[1]):  # they share each panel
            pair = _as_words(gate), _as_words(up)
        return self._pack(pair, gated=True)

    def _read(self, tensor: StoredTensor, role: Role = "plain") -> _Part:
        weights = tensor.read()
        if isinstance(weights, QuantizedMatrix) and self._config.quantization:
            self._warn_of_kept_grid()
        encoding = choose_encoding(role, weights, self._config, self._instruction_set)
        return _Part(tensor.name, weights, encoding, tensor.shape)

    def _warn_of_kept_grid(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "quantization=%r has no effect on the weights that this checkpoint has already "
                "quantized; to apply it, load the 16-bit model",
                self._config.quantization,
            )

    def _pack(
        self, parts: Sequence[_Part], *, gated: bool = False, counted: bool = True
    ) -> _native.Matrix:
        encoding, inputs = parts[0].encoding, parts[0].shape[1]
        starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        if counted:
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
            parts[0].input_order,
            self.arena.allocate,
        )
        for part, start in zip(parts, starts, strict=False):
            weights, place = part.weights, (0, start > 0) if gated else (start, False)
            if isinstance(weights, QuantizedMatrix):
                matrix.pack_codes(
                    weights.codes, weights.scales, weights.offsets, weights.bits, *place
                )
            elif not matrix.pack_floats(*_as_bytes(weights), *place):
                raise CheckpointError(
                    f"the tensor {part.name!r} has a weight that is NaN, infinite, "
                    f"or too large for {encoding}"
                )
        return matrix

    def _input_scales(self, parts: Sequence[_Part], inputs: int) -> Floats:
        """The typical size of each input's weights, relative to the others'.

        Training gives small weights to the inputs that run large, so those weights need the finest
        steps. Moving the size from the weights to the activations gives them that, uncalibrated.
        """
        shares = np.zeros((16, padded(inputs)), np.float32)
        for part in parts:
            assert not isinstance(part.weights, QuantizedMatrix)
            self._device.add_input_shares(*_as_bytes(part.weights), inputs, shares)
        totals = shares.sum(axis=0)[:inputs]
        relative = (totals / (totals.mean() or 1)).clip(2.0**-8, 2.0**8)
        scales: Floats = relative ** np.float32(_BALANCE / 2)
        return scales


def _as_words(tensor: StoredTensor) -> _Part:
    """The form that holds any weights."""
    return _Part(tensor.name, tensor.read_float32(), WORDS, tensor.shape)


def _as_bytes(weights: FloatArray) -> tuple[NDArray[np.uint8], _native.Format]:
    return weights.view(np.uint8), FLOAT_FORMATS[weights.dtype.name]
