"""FP8 in NumPy: a checkpoint's matrices, the rounding of inputs, and Hopper's tensor cores."""

import itertools

import ml_dtypes
import numpy as np

from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix, CodedReader, Scales

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
_names = itertools.count()


def fp8_tensor(floats, scales, rounds_inputs=True):
    """As a checkpoint with these 8-bit floats and [rows, groups] scales reads."""
    levels = np.arange(256, dtype="u1").view(floats.dtype).astype(np.float32)
    levels[~np.isfinite(levels)] = 0
    name, group = "e4m3" if floats.dtype == E4M3 else "e5m2", floats.shape[1] // scales.shape[1]
    format = CodedFormat(name, tuple(levels.tolist()), group, rounds_inputs=rounds_inputs)
    matrix = CodedMatrix(format, floats.view("u1"), Scales(scales.astype(np.float32)))
    reader = Reader.of_codes(CodedReader(format, lambda: matrix))
    return StoredTensor(f"fp8_{next(_names)}", floats.shape, floats.nbytes, reader)


def random_fp8(outputs, inputs, group=None, seed=0, **options):
    """Its weights have a deviation near 1."""
    rng = np.random.default_rng(seed)
    scales = rng.uniform(0.5, 1.5, (outputs, inputs // (group or inputs))) / 64
    return fp8_tensor(rng.normal(0, 64, (outputs, inputs)).astype(E4M3), scales, **options)


def rounded(x, group):
    """With each group of a row on a grid of its own, in float64."""
    parts = []
    for part in np.split(x.astype(np.float64), range(group, x.shape[1], group), axis=1):
        peaks = np.maximum(abs(part).max(axis=1, keepdims=True), 1e-20)
        factors = (448 / peaks).astype(ml_dtypes.bfloat16).astype(np.float64)
        parts.append((part * factors).astype(E4M3).astype(np.float64) / factors)
    return np.hstack(parts)


def hopper_dot(a, b, total):
    """32 products at a time are added to the sum, all cut to 14 bits below the largest of them.

    That is what DeepSeek-V3's report found. A kernel that keeps a long sum there loses accuracy.
    """
    a, b = a.astype(np.float32), b.astype(np.float32)
    for start in range(0, len(b), 32):
        products = a.T[start : start + 32, :, None] * b[start : start + 32, None, :]
        terms = np.concatenate([products, total[None]])
        unit = np.ldexp(np.float32(1), np.frexp(abs(terms).max(axis=0))[1] - 14)
        total = np.trunc(terms / unit).sum(axis=0) * unit
    return total
