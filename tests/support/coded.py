"""Random matrices in each coded format, beside the floats that another library decodes them to.

The GPU tests run without the `gguf` package. Only `coded` and `OTHER_TYPES` need it.
"""

import functools
import itertools

import ml_dtypes
import numpy as np

from tokenmill.backends.ops import Projection
from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix, CodedReader, Scales
from tokenmill.checkpoints.gguf.blocks import block_type
from tokenmill.checkpoints.gguf.coded_blocks import CODED_TYPES

_Q4_K = 12
_NUMBERS = {block_type(number).name: number for number in (*CODED_TYPES, _Q4_K)}
OWN_GRIDS = {"MXFP4": 1.25, "NVFP4": 1.25, "IQ4_NL": 1.25, "IQ4_XS": 1.25, "Q3_K": 1.5, "Q2_K": 1.5}
"""How many times its size in the file each may take in memory."""
OTHER_TYPES = [name for code in CODED_TYPES if (name := block_type(code).name) not in OWN_GRIDS]
FP8 = {"E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2}
_names = itertools.count()


@functools.cache
def _pool(number, largest):
    """Random bytes whose weights reach about `largest`."""
    rng, kind, found = np.random.default_rng(number), block_type(number), []
    while sum(map(len, found)) < 64:
        blocks = rng.integers(256, size=(2048, kind.nbytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            decoded = kind.decode(blocks)
            peaks = abs(decoded if kind.coded else decoded.dequantize()).max(axis=1)
        found.append(blocks[(peaks > largest / 4) & (peaks <= largest)])
    return np.concatenate(found)


def ggml_blocks(name, *shape, seed=0, largest=4):
    """The bytes of a tensor."""
    pool, kind = _pool(_NUMBERS[name], largest), block_type(_NUMBERS[name])
    picks = np.random.default_rng(seed).integers(len(pool), size=np.prod(shape) // kind.weights)
    return pool[picks].reshape(*shape[:-1], -1)


def _tensor(name, outputs, inputs, seed):
    """8-bit floats take every finite code, in groups of 128."""
    if name in FP8:
        rng, levels = np.random.default_rng(seed), np.arange(256, dtype="u1").view(FP8[name])
        levels = levels.astype(np.float32)
        codes = rng.choice(np.flatnonzero(np.isfinite(levels)), (outputs, inputs)).astype("u1")
        levels[~np.isfinite(levels)] = 0
        scales = (rng.uniform(2, 6, (outputs, inputs // 128)) / levels.max()).astype(np.float32)
        format = CodedFormat(name.lower(), tuple(levels.tolist()), 128)
        matrix, nbytes = CodedMatrix(format, codes, Scales(scales)), codes.nbytes
    else:
        data = ggml_blocks(name, outputs, inputs, seed=seed)
        matrix, nbytes = CODED_TYPES[_NUMBERS[name]].decode(data), data.nbytes
    reader = Reader.of_codes(CodedReader(matrix.format, lambda: matrix))
    return StoredTensor(f"coded{next(_names)}", (outputs, inputs), nbytes, reader)


def coded(name, outputs, inputs, seed=0):
    """A stored tensor, and its floats."""
    import gguf

    tensor = _tensor(name, outputs, inputs, seed)
    if name in FP8:
        matrix = tensor.coded.read()
        scales = matrix.scales.values.repeat(128, axis=1)
        return tensor, matrix.codes.view(FP8[name]).astype(np.float32) * scales
    data = ggml_blocks(name, outputs, inputs, seed=seed)
    return tensor, gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def coded_projection(name, outputs, inputs, seed=0):
    return Projection(_tensor(name, outputs, inputs, seed))
