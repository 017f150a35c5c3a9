"""Lays out the weight table: matrices packed for the kernels, and vectors of floats."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.formats import (
    FLOAT_FORMATS,
    WORDS,
    Encoding,
    choose_encoding,
    coded_encoding,
    shared_encoding,
)
from tokenmill.backends.cpu.memory import Arena, padded
from tokenmill.backends.cpu.numa import nodes_to_interleave
from tokenmill.backends.cpu.tuning import count_planes
from tokenmill.backends.ops import Projection
from tokenmill.backends.weights import Role, Weight, WeightTable, kept_format, read_coded
from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import CheckpointError

_FLOAT_TYPES: Mapping[_native.Format, type[np.generic]] = {
    _native.Format.FLOAT32: np.float32,
    _native.Format.FLOAT16: np.float16,
    _native.Format.BFLOAT16: ml_dtypes.bfloat16,
}
_BALANCE = 1.25
"""The power of an input's RMS weight that is moved. 1 to 1.4 did best on SmolLM2-135M and 360M."""


@dataclass(frozen=True)
class _Part:
    tensor: StoredTensor
    role: Role
    encoding: Encoding
    coded: CodedFormat | None = None
    """The checkpoint's format, if its codes are kept."""

    @property
    def keeps_grid(self) -> bool:
        """Whether the checkpoint's integer codes are copied as they are."""
        is_float = isinstance(self.tensor.format, str)
        return not is_float and self.role != "exact" and self.encoding != WORDS

    @property
    def input_order(self) -> Ints | None:
        stored = self.tensor.format
        return stored.column_order if self.keeps_grid and not isinstance(stored, str) else None

    def can_join(self, other: "_Part") -> bool:
        orders = {
            None if (o := part.input_order) is None else o.tobytes() for part in (self, other)
        }
        return self.encoding == other.encoding and len(orders) == 1

    def as_words(self) -> "_Part":
        """In the encoding that holds any weights."""
        return _Part(self.tensor, self.role, WORDS)

    def read(self, source: StoredTensor) -> FloatArray | QuantizedMatrix | CodedMatrix:
        """`source` is the part's tensor, or one that replaces it."""
        if self.coded:
            return read_coded(source, self.coded)
        data = source.read()
        return (
            data.dequantize() if isinstance(data, QuantizedMatrix) and not self.keeps_grid else data
        )


class Packer:
    """It only reserves memory. No weight is read until `weights.fill()`."""

    def __init__(self, device: _native.Device, config: BackendConfig, instruction_set: str) -> None:
        self._device = device
        self._config = config
        self._instruction_set = instruction_set
        self._planes = count_planes()
        self._tables: dict[str, _native.Matrix] = {}
        self.arena = Arena(nodes_to_interleave(Machine()))
        self.weights: WeightTable[NDArray[np.generic]] = WeightTable()

    def floats(self, tensor: StoredTensor, memory: Floats | None = None) -> Floats:
        target = np.zeros(tensor.shape, np.float32) if memory is None else memory

        def fill(sources: Sequence[StoredTensor]) -> None:
            target[:] = sources[0].read_float32()

        self.weights.add(Weight([tensor], "exact", "float32", [target], fill))
        return target

    def table(self, tensor: StoredTensor) -> _native.Matrix:
        """An embedding or a head; one tensor is packed once."""
        if tensor.name not in self._tables:
            part = self._part(tensor, "table")
            plain = part if part.input_order is None else part.as_words()
            self._tables[tensor.name] = self._reserve([plain])
        return self._tables[tensor.name]

    def matrix(self, tensor: StoredTensor, role: Role) -> _native.Matrix:
        return self._reserve([self._part(tensor, role)])

    def side_by_side(self, projections: Sequence[Projection]) -> list[tuple[_native.Matrix, slice]]:
        """As few matrices as the parts' encodings and sizes allow, with the parts in each."""
        parts = [self._part(projection.weight, projection.role) for projection in projections]
        cuts = [
            index
            for index, (last, part) in enumerate(itertools.pairwise(parts), 1)
            if last.tensor.shape[0] % _native.ROW_ALIGNMENT or not last.can_join(part)
        ]
        runs = itertools.starmap(slice, itertools.pairwise([0, *cuts, len(parts)]))
        return [(self._reserve(parts[run]), run) for run in runs]

    def gated(self, gate: Projection, up: Projection) -> _native.Matrix:
        pair = [self._part(projection.weight, projection.role) for projection in (gate, up)]
        if not pair[0].can_join(pair[1]):  # They share each panel.
            shared = shared_encoding(*(part.coded or part.tensor.format for part in pair))
            pair = [p.as_words() if shared == WORDS else replace(p, encoding=shared) for p in pair]
        return self._reserve(pair, gated=True)

    def _part(self, tensor: StoredTensor, role: Role) -> _Part:
        if role != "exact" and (coded := kept_format(tensor, self._config.quantization)):
            return _Part(tensor, role, coded_encoding(coded), coded)
        encoding = choose_encoding(role, tensor.format, self._config, self._instruction_set)
        return _Part(tensor, role, encoding)

    def _reserve(self, parts: Sequence[_Part], *, gated: bool = False) -> _native.Matrix:
        first, sources = parts[0], [part.tensor for part in parts]
        encoding, (outputs, inputs) = first.encoding, first.tensor.shape
        scales = np.ones(inputs + -inputs % _native.INPUT_ALIGNMENT, np.float32)
        memory: list[NDArray[np.generic]] = [scales]

        def allocate(size: int) -> NDArray[np.uint8]:
            memory.append(piece := self.arena.allocate(size))
            return piece

        matrix = _native.Matrix(
            self._device,
            encoding.format,
            outputs if gated else sum(source.shape[0] for source in sources),
            inputs,
            encoding.group,
            encoding.has_offsets,
            gated,
            scales,
            first.input_order,
            self._planes.narrow if encoding.is_narrow else self._planes.wide,
            allocate,
            encoding.tables,
        )
        packed = _Packed(self._device, matrix, scales, parts, gated)
        fill_part = None if encoding.balanced else packed.fill_part
        fills = packed.fill, fill_part, functools.partial(self._check_type, parts)
        self.weights.add(Weight(sources, first.role, str(encoding), memory, *fills))
        return matrix

    def _check_type(self, parts: Sequence[_Part], index: int, new: StoredTensor) -> None:
        """The kernels widen floats exactly, so only the rounded values need to agree."""
        part = parts[index]
        held, fresh = part.encoding.format, self._part(new, part.role).encoding.format
        if held == fresh or held not in _FLOAT_TYPES or fresh not in _FLOAT_TYPES:
            return
        values = new.read_float32()
        with np.errstate(over="ignore"):
            rounded = [values.astype(_FLOAT_TYPES[f]).astype(np.float32) for f in (held, fresh)]
        if not np.array_equal(rounded[0], rounded[1], equal_nan=True):
            cure = (
                f"start from a checkpoint that stores it as {new.format}"
                if part.role == "exact"
                else "set dtype, which then applies to every type"
            )
            raise CheckpointError(
                f"the tensor {part.tensor.name!r} is {new.format}, but the engine holds it as "
                f"{part.encoding} because of the first checkpoint's type, so results would differ "
                f"from a fresh start's. Send it as {part.encoding}, or {cure}"
            )


@dataclass(frozen=True)
class _Packed:
    device: _native.Device
    matrix: _native.Matrix
    scales: Floats
    parts: Sequence[_Part]
    gated: bool

    def fill(self, sources: Sequence[StoredTensor]) -> None:
        values = [part.read(source) for part, source in zip(self.parts, sources, strict=True)]
        self.scales[:] = 1
        if self.parts[0].encoding.balanced:
            inputs = self.matrix.inputs
            self.scales[:inputs] = _input_scales(self.device, values, inputs)
        for index, data in enumerate(values):
            self._pack(index, data)

    def fill_part(self, index: int, source: StoredTensor) -> None:
        self.scales[:] = 1
        self._pack(index, self.parts[index].read(source))

    def _pack(self, index: int, data: FloatArray | QuantizedMatrix | CodedMatrix) -> None:
        matrix, encoding = self.matrix, self.parts[0].encoding
        start = sum(part.tensor.shape[0] for part in self.parts[:index])
        place = (0, start > 0) if self.gated else (start, False)
        if isinstance(data, CodedMatrix):
            _pack_coded(matrix, encoding, data, *place)
        elif isinstance(data, QuantizedMatrix):
            matrix.pack_codes(data.codes, data.scales, data.offsets, data.bits, *place)
        elif not matrix.pack_floats(*_as_bytes(data), *place):
            raise CheckpointError(
                f"the tensor {self.parts[index].tensor.name!r} has a weight that is NaN, "
                f"infinite, or too large for {encoding}"
            )


def _pack_coded(
    matrix: _native.Matrix, encoding: Encoding, data: CodedMatrix, first_output: int, up: bool
) -> None:
    parts = [data.scales, data.offsets] if data.offsets else [data.scales]
    codes, bits, multiples, row_factors = data.codes, 0, None, None
    factors = [part.factors.astype(np.float32) for part in parts if part.factors is not None]
    if encoding.scaling == _native.Scaling.MULTIPLES:
        grids, multiples = factors, np.array([part.values for part in parts], np.int8)
    elif data.format.scaling == "row_factor":
        grids, row_factors = [data.scales.values], factors[0].ravel()
    else:
        grids = [part.product() for part in parts]
    offsets = grids[1] if data.offsets else None
    if encoding.format == _native.Format.INT8:
        codes, bits = (np.array(data.format.levels) + 128).astype(np.uint8)[codes], 8
        offsets = None if offsets is None else offsets - np.float32(128) * grids[0]
    matrix.pack_codes(codes, grids[0], offsets, bits, first_output, up, multiples, row_factors)


def _input_scales(
    device: _native.Device, parts: Sequence[FloatArray | QuantizedMatrix | CodedMatrix], inputs: int
) -> Floats:
    """The typical size of each input's weights, relative to the others'.

    Training gives small weights to the inputs that run large, so those weights need the finest
    steps. Moving the size from the weights to the activations gives them that, uncalibrated.
    """
    shares = np.zeros((16, padded(inputs)), np.float32)
    for part in parts:
        assert isinstance(part, np.ndarray)
        device.add_input_shares(*_as_bytes(part), inputs, shares)
    totals = shares.sum(axis=0)[:inputs]
    relative = (totals / (totals.mean() or 1)).clip(2.0**-8, 2.0**8)
    scales: Floats = relative ** np.float32(_BALANCE / 2)
    return scales


def _as_bytes(weights: FloatArray) -> tuple[NDArray[np.uint8], _native.Format]:
    return weights.view(np.uint8), FLOAT_FORMATS[weights.dtype.name]
