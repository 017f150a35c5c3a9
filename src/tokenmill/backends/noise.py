"""Counter-based sampling noise. Every backend draws exactly these numbers."""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def noise_key(seed: int, position: int) -> int:
    """The 64 bits from which the token at `position` gets its noise (SplitMix64)."""
    return _mix64((_mix64(seed) + (position + 1) * _GOLDEN) & _MASK)


def seed_key(seed: int) -> int:
    """The part of `noise_key` that is the same at every position."""
    return _mix64(seed)


def noise_keys(seed_keys: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """`noise_key` for many rows at once."""
    x = seed_keys + (positions + 1) * _GOLDEN
    x = (x ^ x >> 30) * _MULTIPLIERS[0]
    x = (x ^ x >> 27) * _MULTIPLIERS[1]
    return np.asarray(x ^ x >> 31, np.uint64)


def uniforms(key: int, count: int) -> NDArray[np.float64]:
    """One number in (0, 1) for each token id below `count`.

    A token's exponential noise is `-log1p(-u)`. The winner has a small `u`, where floats are dense,
    so rare tokens are drawn at their true rate.
    """
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32)
    bits = _mix32(_mix32(np.arange(count, dtype=np.uint32) + low) ^ high)
    return ((bits >> 1) + 0.5) * 2.0**-31


def _mix64(x: int) -> int:
    x = (x ^ x >> 30) * _MULTIPLIERS[0] & _MASK
    x = (x ^ x >> 27) * _MULTIPLIERS[1] & _MASK
    return x ^ x >> 31


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return (x ^ x >> 16).astype(np.uint32)
