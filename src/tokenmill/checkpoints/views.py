"""Tensors derived from stored ones. Making a view reads nothing, and it has its own name."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    Reader,
    StoredTensor,
    WeightFormat,
    float_format,
)
from tokenmill.checkpoints.coded import KERNEL_GROUP, CodedReader

_Columns = TypeVar("_Columns", bound=Sequence[int])

_COMPARED_ROWS = 1024
_LARGEST_READ = 1 << 30
"""The columns of a larger matrix of floats, such as a table of all layers, are read in parts."""


def rows(tensor: StoredTensor, span: range) -> StoredTensor:
    """Part of a vector, or some rows of a matrix. A stack counts as one tall matrix."""
    row = tensor.shape[1:][-1:]
    if (len(span), *row) == tensor.shape:
        return tensor
    name = f"{tensor.name}[{span.start}:{span.stop}]"
    if narrowed := tensor.narrow(span):
        return replace(narrowed, name=name)
    return _taken_rows(tensor, name, span)


def split_rows(tensor: StoredTensor, *counts: int) -> list[StoredTensor]:
    """One run of rows after another."""
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [rows(tensor, range(start, stop)) for start, stop in bounds]


def in_runs(tensor: StoredTensor, most: int) -> Iterator[tuple[range, StoredTensor]]:
    """All the rows of a matrix or a stack, in runs of one row or of at most `most` weights.

    If its format cannot read rows alone, it is read once, and held until the runs are dropped.
    """
    every = range(math.prod(tensor.shape[:-1]))
    if math.prod(tensor.shape) <= most:
        yield every, tensor
        return
    height = max(1, most // tensor.shape[-1])
    spans = [every[start : start + height] for start in every[::height]]
    runs = list(itertools.takewhile(bool, map(tensor.narrow, spans)))
    coded = tensor.coded and CodedReader(tensor.coded.format, functools.cache(tensor.coded.read))
    held = replace(
        tensor, read=Reader(functools.cache(tensor.read), lambda: tensor.format, coded=coded)
    )
    for span, run in itertools.zip_longest(spans, runs):
        yield span, run or _taken_rows(held, tensor.name, span)


def permuted_rows(tensor: StoredTensor, order: Sequence[int]) -> StoredTensor:
    """Row i is row `order[i]` of a matrix or a vector. A quantized matrix stays quantized."""

    def narrow(span: range) -> StoredTensor | None:
        wanted = order[span.start : span.stop]
        covering = tensor.narrow(range(min(wanted), max(wanted) + 1)) if span else None
        return covering and permuted_rows(covering, np.subtract(wanted, min(wanted)).tolist())

    name = f"{tensor.name}[order {_digest(order)}]"
    return replace(_taken_rows(tensor, name, order), narrow=narrow)


def columns(tensor: StoredTensor, span: range) -> StoredTensor:
    """Part of a matrix's inputs."""
    height, width = tensor.shape
    if len(span) == width:
        return tensor

    def read() -> FloatArray | QuantizedMatrix:
        if tensor.nbytes > _LARGEST_READ and height > 1 and isinstance(tensor.format, str):
            halves = [
                tensor.narrow(part) for part in (range(height // 2), range(height // 2, height))
            ]
            if halves[0] and halves[1]:
                return np.concatenate([np.asarray(columns(h, span).read()) for h in halves if h])
        data = tensor.read()
        if isinstance(data, QuantizedMatrix):
            return _quantized_columns(data, span)
        return data[:, span.start : span.stop].copy()

    def format() -> WeightFormat:
        whole = tensor.format
        return _cut_format(whole, span).or_floats() if isinstance(whole, QuantizedFormat) else whole

    name, nbytes = f"{tensor.name}[:, {span.start}:{span.stop}]", tensor.nbytes * len(span) // width
    direct = tensor.read.columns(span) if isinstance(tensor.read, Reader) else None
    coded = _coded_columns(tensor, lambda: np.array(span), math.gcd(span.start, span.stop))
    reader, narrow = direct or coded or Reader(read, format), _narrow_first(tensor, columns, span)
    return StoredTensor(name, (height, len(span)), nbytes, reader, narrow)


def permuted_columns(tensor: StoredTensor, order: Sequence[int]) -> StoredTensor:
    """Cuts a matrix into equal runs of columns, and makes run `order[i]` its run i.

    A quantized matrix keeps its codes, if kernels take the groups that are left.
    """
    height, width = tensor.shape
    run, rest = divmod(width, len(order))
    if rest:
        raise ValueError(f"Cannot cut the {width} columns of {tensor.name} into {len(order)} runs.")

    def format() -> WeightFormat:
        whole = tensor.format
        if not isinstance(whole, QuantizedFormat):
            return whole
        if whole.column_order is not None:
            return "float32"
        return replace(whole, group_size=math.gcd(whole.group_size, run)).or_floats()

    def indices() -> NDArray[np.intp]:
        return np.arange(width).reshape(-1, run)[list(order)].ravel()

    def read() -> FloatArray | QuantizedMatrix:
        data, result, taken = tensor.read(), format(), indices()
        if not isinstance(data, QuantizedMatrix):
            return data.take(taken, axis=1)
        if not isinstance(result, QuantizedFormat):
            return data.dequantize().take(taken, axis=1)
        groups = taken[:: result.group_size] // data.group_size
        offsets = None if data.offsets is None else data.offsets.take(groups, axis=1)
        codes, scales = data.codes.take(taken, axis=1), data.scales.take(groups, axis=1)
        return replace(data, codes=codes, scales=scales, offsets=offsets)

    name = f"{tensor.name}[:, order {_digest(order)}]"
    reader = _coded_columns(tensor, indices, run) or Reader(read, format)
    narrow = _narrow_first(tensor, permuted_columns, order)
    return StoredTensor(name, (height, width), tensor.nbytes, reader, narrow)


def item(stack: StoredTensor, index: int) -> StoredTensor:
    """One matrix of a stack."""
    height = stack.shape[1]
    return rows(stack, range(index * height, (index + 1) * height))


def transposed(tensor: StoredTensor) -> StoredTensor:
    """It reads as floats, since the groups of a quantized matrix lie along its rows.

    FP8 keeps its codes, and transposing again gives back the first matrix with its own.
    """
    if isinstance(tensor.read, Reader) and tensor.read.transpose:
        return replace(tensor.read.transpose(), name=f"{tensor.name}.T")

    def narrow(span: range) -> StoredTensor | None:
        if isinstance(tensor.format, str) and not tensor.coded and tensor.narrow(range(1)):
            return transposed(columns(tensor, span))
        return None  # Each span would decode or compute the whole matrix again.

    reader = replace(_float_reader(tensor, lambda floats: floats.T), transpose=lambda: tensor)
    return StoredTensor(f"{tensor.name}.T", tensor.shape[::-1], tensor.nbytes, reader, narrow)


def reshaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    """The same values in another shape. It reads as floats."""
    if math.prod(shape) != math.prod(tensor.shape):
        raise ValueError(f"Cannot reshape {tensor.name} from {tensor.shape} to {shape}.")
    reader = _float_reader(tensor, lambda floats: floats.reshape(shape))
    return StoredTensor(f"{tensor.name}.reshape{shape}", shape, tensor.nbytes, reader)


def after_zeros(matrix: StoredTensor, count: int) -> StoredTensor:
    """With this many rows of zeros before its own. It reads as floats."""
    reader = _float_reader(matrix, lambda floats: np.pad(floats, ((count, 0), (0, 0))))
    shape = count + matrix.shape[0], matrix.shape[1]
    nbytes = matrix.nbytes * shape[0] // matrix.shape[0]
    return StoredTensor(f"{matrix.name}.after_zeros({count})", shape, nbytes, reader)


def plus_one(tensor: StoredTensor) -> StoredTensor:
    """In float32, where the sum loses none of a small weight's digits."""
    reader = Reader(lambda: tensor.read_float32() + 1, lambda: "float32")
    return StoredTensor(f"1+{tensor.name}", tensor.shape, 4 * math.prod(tensor.shape), reader)


def minus_one(tensor: StoredTensor) -> StoredTensor:
    """For a reader that restores what a converter changed, so it keeps the name."""
    return replace(tensor, read=Reader(lambda: tensor.read_float32() - 1, lambda: "float32"))


def scaled(tensor: StoredTensor, factor: float) -> StoredTensor:
    """In float32."""
    reader = Reader(lambda: tensor.read_float32() * np.float32(factor), lambda: "float32")
    name = f"{factor}*{tensor.name}"
    return StoredTensor(name, tensor.shape, 4 * math.prod(tensor.shape), reader)


def sum_of_rows(tensor: StoredTensor, factors: Mapping[int, float]) -> StoredTensor:
    """One row in float32: the sum of these rows of a matrix or a vector, each times its factor."""

    def read() -> NDArray[np.float32]:
        terms = [rows(tensor, range(at, at + 1)).read_float32() * by for at, by in factors.items()]
        total: NDArray[np.float32] = np.sum(terms, axis=0, dtype=np.float32)
        return total

    name, shape = f"{tensor.name}.sum{dict(factors)}", (1, *tensor.shape[1:])
    return StoredTensor(name, shape, 4 * math.prod(shape), Reader(read, lambda: "float32"))


def in_memory(name: str, values: FloatArray) -> StoredTensor:
    """It reads as `values` itself, and not as a copy."""

    def narrow(span: range) -> StoredTensor:
        return in_memory(name, values.reshape(-1, *values.shape[1:][-1:])[span.start : span.stop])

    reader = Reader(lambda: values, lambda: float_format(values.dtype))
    return StoredTensor(name, values.shape, values.nbytes, reader, narrow)


def copied(tensor: StoredTensor) -> StoredTensor:
    """Reads a tensor of floats now, into memory of its own."""
    return in_memory(tensor.name, np.array(tensor.read()))


def stacked(name: str, parts: Sequence[StoredTensor], *shape: int) -> StoredTensor:
    """A stack from equally tall matrices, which lie one below another. Each keeps its format."""
    height = parts[0].shape[0]

    def read() -> FloatArray:
        return np.concatenate([part.read_float32() for part in parts]).reshape(shape)

    def narrow(span: range) -> StoredTensor | None:
        if span.start % height or span.stop % height:
            return None
        within = parts[span.start // height : span.stop // height]
        return within[0] if len(within) == 1 else stacked(name, within, len(span), shape[-1])

    nbytes = sum(part.nbytes for part in parts)
    return StoredTensor(name, shape, nbytes, Reader(read, lambda: "float32"), narrow)


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two float matrices hold the same bytes. It reads up to their first difference."""
    if first is second:
        return True
    if (first.shape, first.nbytes) != (second.shape, second.nbytes):
        return False
    every = range(first.shape[0])
    for start in every[::_COMPARED_ROWS]:
        a, b = (rows(t, every[start : start + _COMPARED_ROWS]).read() for t in (first, second))
        if isinstance(a, QuantizedMatrix) or isinstance(b, QuantizedMatrix):
            return False
        if a.tobytes() != b.tobytes():
            return False
    return True


def _digest(order: Sequence[int]) -> str:
    return hashlib.sha256(np.array(order, np.int64).tobytes()).hexdigest()[:16]


def _narrow_first(
    tensor: StoredTensor, view: Callable[[StoredTensor, _Columns], StoredTensor], which: _Columns
) -> Callable[[range], StoredTensor | None]:
    """The `narrow` of a view that treats every row alike."""
    return lambda span: (part := tensor.narrow(span)) and view(part, which)


def _taken_rows(tensor: StoredTensor, name: str, indices: Sequence[int]) -> StoredTensor:
    """Reads the whole tensor, and keeps a copy of these rows."""
    shape = (len(indices), *tensor.shape[1:][-1:])

    def read() -> FloatArray | QuantizedMatrix:
        data, taken = tensor.read(), np.array(indices, np.intp)
        if not isinstance(data, QuantizedMatrix):
            return data.reshape(-1, *shape[1:]).take(taken, axis=0)
        codes, scales = data.codes.take(taken, axis=0), data.scales.take(taken, axis=0)
        offsets = None if data.offsets is None else data.offsets.take(taken, axis=0)
        return replace(data, codes=codes, scales=scales, offsets=offsets)

    nbytes = tensor.nbytes * math.prod(shape) // math.prod(tensor.shape)
    reader = Reader(read, lambda: tensor.format)
    if coded := tensor.coded:
        taken = CodedReader(coded.format, lambda: coded.read().rows(np.array(indices, np.intp)))
        reader = Reader.of_codes(taken)
    return StoredTensor(name, shape, nbytes, reader)


def _coded_columns(
    tensor: StoredTensor, indices: Callable[[], NDArray[np.intp]], run: int
) -> Reader | None:
    if not (coded := tensor.coded):
        return None
    cut = CodedReader(coded.format.cut(run), lambda: coded.read().columns(indices(), run))
    return Reader.of_codes(cut)


def _float_reader(tensor: StoredTensor, rearrange: Callable[[FloatArray], FloatArray]) -> Reader:
    def read() -> FloatArray:
        data = tensor.read()
        floats = data.dequantize() if isinstance(data, QuantizedMatrix) else data
        return np.ascontiguousarray(rearrange(floats))

    def format() -> WeightFormat:
        return "float32" if isinstance(tensor.format, QuantizedFormat) else tensor.format

    return Reader(read, format)


def _cut_format(whole: QuantizedFormat, span: range) -> QuantizedFormat:
    """The format of the columns `span`, whether or not kernels take its groups."""
    if whole.column_order is not None:
        # The span holds an uneven part of every act-order group, so it is quantized again. In 8
        # bits and small groups, that adds about a thousandth of the first squared error.
        return QuantizedFormat(8, math.gcd(len(span), 2 * KERNEL_GROUP))
    # Where a cut falls within a group, all groups are divided until it does not.
    return replace(whole, group_size=math.gcd(whole.group_size, span.start, span.stop))


def _quantized_columns(matrix: QuantizedMatrix, span: range) -> FloatArray | QuantizedMatrix:
    part, size = slice(span.start, span.stop), _cut_format(matrix.format, span).group_size
    if matrix.column_order is not None:
        weights = matrix.dequantize()[:, part]
        return weights.copy() if size % KERNEL_GROUP else _as_int8(weights, size)
    groups = np.arange(span.start, span.stop, size) // matrix.group_size
    offsets = None if matrix.offsets is None else matrix.offsets.take(groups, axis=1)
    codes, scales = matrix.codes[:, part].copy(), matrix.scales.take(groups, axis=1)
    cut = QuantizedMatrix(matrix.bits, codes, scales, offsets)
    return cut.dequantize() if size % KERNEL_GROUP else cut


def _as_int8(weights: NDArray[np.float32], group_size: int) -> QuantizedMatrix:
    groups = weights.reshape(len(weights), -1, group_size)
    scales = np.abs(groups).max(axis=2) / np.float32(127)
    codes = np.rint(groups / np.where(scales > 0, scales, 1)[..., None]) + 128
    return QuantizedMatrix(8, codes.astype(np.uint8).reshape(weights.shape), scales)
