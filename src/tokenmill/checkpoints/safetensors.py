"""The safetensors format: a length, a JSON table of tensors, then their bytes.

The `safetensors` package copies each tensor out of one mapping of the whole file, which keeps
every page that was read resident. This reader maps one tensor at a time.
"""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    FloatFormat,
    Reader,
    StoredTensor,
    float_format,
)
from tokenmill.checkpoints.weight_files import check_numbers, read_range, truncated
from tokenmill.config.json import Json, parse_object
from tokenmill.errors import CheckpointError
from tokenmill.files import open_file

_LARGEST_HEADER = 100_000_000
_MOST_DIMENSIONS = 8

DTYPES: dict[str, np.dtype[np.generic]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Entry:
    """One tensor's place in a file, checked against the file's size."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    may_map: bool = True

    def read(self) -> NDArray[np.generic]:
        dtype = DTYPES[self.dtype]
        data = read_range(self.path, self.offset, self.nbytes, dtype.itemsize, self.may_map)
        return data.view(dtype).reshape(self.shape)

    def format(self) -> FloatFormat:
        if self.dtype not in ("F64", "F32", "F16", "BF16"):
            raise CheckpointError(
                f"{self.path} stores {self.name} as {self.dtype}, and config.json has no "
                "quantization_config that says how to read it."
            )
        return float_format(DTYPES[self.dtype])

    def read_floats(self) -> FloatArray:
        weights = self.read().astype(self.format(), copy=False)
        check_numbers(self.path, self.name, weights)
        return weights

    def item(self, index: int) -> "Entry":
        nbytes = self.nbytes // self.shape[0]
        return replace(
            self, shape=self.shape[1:], offset=self.offset + index * nbytes, nbytes=nbytes
        )

    def rows(self, part: slice | range) -> "Entry":
        """A stack counts as one tall matrix."""
        row, count = self.shape[1:][-1:], part.stop - part.start
        stride = math.prod(row) * DTYPES[self.dtype].itemsize
        offset = self.offset + part.start * stride
        return replace(self, shape=(count, *row), offset=offset, nbytes=count * stride)

    def stored(self) -> StoredTensor:
        reader = Reader(self.read_floats, self.format)
        integers = self._read_integers if self.dtype in ("I32", "I64") else None
        return StoredTensor(
            self.name, self.shape, self.nbytes, reader, self._narrow, read_integers=integers
        )

    def _read_integers(self) -> NDArray[np.int64]:
        return self.read().astype(np.int64)

    def _narrow(self, rows: range) -> StoredTensor:
        return self.rows(rows).stored()


def read_entries(path: Path, may_map: bool = True) -> dict[str, Entry]:
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > _LARGEST_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file.")
        header = os.pread(file.fileno(), length, 8)
    if len(header) < length:
        raise truncated(path, size, 8 + length)
    table = parse_object(header, f"The header of {path}")
    entries = [
        _entry(path, name, fields, 8 + length, may_map)
        for name, fields in table.items()
        if name != "__metadata__"
    ]
    end = 8 + length
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.nbytes)):
        if entry.offset != end:
            raise CheckpointError(f"{path} is damaged: {entry.name} is not where it should be.")
        end += entry.nbytes
    if end > size:
        raise truncated(path, size, end)
    return {entry.name: entry for entry in entries}


def _entry(path: Path, name: str, fields: Json, data_start: int, may_map: bool) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*dims], "data_offsets": [int(begin), int(end)]}:
            if dtype not in DTYPES:
                raise CheckpointError(f"{path} stores {name} as {dtype}, which is not supported.")
            shape = tuple(dim for dim in dims if type(dim) is int and 0 <= dim < 2**40)
            nbytes = math.prod(shape) * DTYPES[dtype].itemsize
            if len(shape) == len(dims) <= _MOST_DIMENSIONS and nbytes == end - begin:
                return Entry(path, name, dtype, shape, data_start + begin, nbytes, may_map)
    raise CheckpointError(f"{path} is damaged: the header entry of {name} is malformed.")
