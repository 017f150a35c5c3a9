"""The candidate tiles of attention.

A row is a token and one of the query heads that share a KV head. A short span has all its rows in
one small tile, and a long one is cut into large tiles.
"""

from typing import NamedTuple

import torch

from tokenmill.backends.torch.cuda.gpu import Specs
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles

_WIDE_ROWS = 32
"""A tile's sums of 512 numbers a row must fit in registers."""


class Heads(NamedTuple):
    """Over latents, groups of heads stand in for KV heads, and all read the same cache."""

    kv_heads: int
    group: int
    dim: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    is_latent: bool = False
    has_bias: bool = False

    @property
    def lanes(self) -> int:
        return max(power_of_two(self.dim), 16)

    @property
    def is_wide(self) -> bool:
        return self.lanes * self.dtype.itemsize > 256


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    """The pipeline's depth, which is shared between the load of a table and those that need it."""
    programs: int = 2
    """For each multiprocessor: the shares into which a launch's work is divided."""


def _tile(heads: Heads, rows: int, warps: int) -> Tile:
    if heads.dtype.itemsize == 4:
        return Tile(rows, 16, warps, 1)
    return Tile(rows, min(max(8192 // heads.lanes, 16), 64), warps, 3 if heads.is_wide else 5)


def _with_the_same_bits(tile: Tile) -> list[Tile]:
    """Under `deterministic`, neither the shares nor the depth of the pipeline changes a sum."""
    tiles = [tile, tile._replace(programs=4)]
    if tile.stages > 1:
        tiles += [tile._replace(stages=stages) for stages in (3, 5, 7) if stages != tile.stages]
    return tiles


def _short(heads: Heads, least_rows: int) -> list[Tile]:
    tile = _tile(heads, max(power_of_two(heads.group), least_rows), 8 if heads.is_wide else 4)
    return [*_with_the_same_bits(tile), tile._replace(keys=2 * tile.keys, stages=3)]


def _decoding(heads: Heads, tokens: int, invariant: bool, specs: Specs) -> list[Tile]:
    return _short(heads, 16)


def _short_spans(heads: Heads, tokens: int, invariant: bool, specs: Specs) -> list[Tile]:
    return _short(heads, latent_rows(heads.dtype) if heads.is_latent else 32)


def _long_spans(heads: Heads, tokens: int, invariant: bool, specs: Specs) -> list[Tile]:
    if heads.dtype.itemsize == 4:
        tile = _tile(heads, 16, 8)
    elif heads.is_latent or heads.lanes >= 512:
        tile = _tile(heads, _WIDE_ROWS, 8)
    elif invariant or heads.is_wide or heads.has_bias:  # Its terms are staged too.
        tile = _tile(heads, 64, 8 if heads.is_wide else 4)
    else:
        tile = _tile(heads, 128, 8)
    others = [tile._replace(keys=2 * tile.keys)]
    if tile.rows == 128:
        others.append(tile._replace(rows=64, warps=4))
    return _with_the_same_bits(tile) + ([] if invariant else others)


def latent_rows(dtype: torch.dtype) -> int:
    """The most heads in a group. In float32, more would not fit a smaller GPU's shared memory."""
    return 16 if dtype.itemsize == 4 else _WIDE_ROWS


DECODING = Tiles("attention in decoding", _decoding)
SHORT = Tiles("attention of short spans", _short_spans)
"""In a step that does not only decode."""
LONG = Tiles("attention of long spans", _long_spans)
"""Under `deterministic`, of all spans."""
