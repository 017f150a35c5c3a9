"""The candidate tiles of the matmul. The defaults are reasoned, not timed."""

import os
from typing import NamedTuple

import torch

from tokenmill.backends.torch.cuda.gpu import Specs
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles

ONE_TILE = "TOKENMILL_ONE_MATMUL_TILE"
MOST_FP8_FUSED_ROWS = 256
"""Up to a full step of decoding, rounding the inputs to FP8 gets no launch of its own."""
MOST_PARTS = 8
MOST_SPLIT_TILES = 1024
_LEAST_INPUTS_OF_A_PART = 512
_AMPERE_STAGED_BYTES = 96 << 10
"""It fits every chip from sm_80 to sm_89."""


class Shape(NamedTuple):
    outputs: int
    inputs: int
    matrices: int
    dtype: torch.dtype
    bits: int
    """Of a weight."""
    is_lookup: bool
    """Whether the kernel reads each weight from a table. 8-bit floats need none."""
    epilogue: str
    """The name of its class, or empty."""
    fp8_group: int = 0
    """If the matmul is in FP8, how many inputs share a scale."""


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    """The inputs of one step."""
    warps: int
    stages: int
    parts: int = 1
    """How many programs share the inputs. Only with 1 is there one order of summation."""
    rounds_first: bool = False
    """In FP8: whether a launch before the matmul rounds its inputs. The bits are the same."""


def has_one_tile() -> bool:
    """Whether batch-invariant matmuls use one tile for any count of rows: the way out on a device
    whose tensor cores round by the size of the tile."""
    return os.environ.get(ONE_TILE) == "1"


def candidates(shape: Shape, rows: int, invariant: bool, specs: Specs) -> list[Tile]:
    """Every default has 64 outputs for each four warps, so all use one instruction: `wgmma` on
    Hopper and `mma` before. Narrower tiles get `mma` on both, which may round differently."""
    if shape.fp8_group:
        return _fp8_candidates(shape, rows, invariant, specs)
    if shape.dtype.itemsize == 4:  # Exact float32 has no tensor cores.
        tile = Tile(16, 64, 64 if shape.bits == 4 else 32, 8, 1)
        return [tile if invariant else _split(tile, shape, rows, specs)]

    def sized(tile_rows: int, outputs: int, depth: int | None = None) -> Tile:
        return _sized(shape, specs, tile_rows, outputs, depth)

    if invariant and has_one_tile():
        return [sized(64, 64)]
    height = max(power_of_two(rows // shape.matrices), 16)
    sizes = [(256, 128)] if specs.capability == 90 and shape.bits == 16 else []
    sizes += [(128, 128), (128, 64)]
    large = [sized(*size) for size in sizes if size[0] <= height]
    small = sized(min(height, 64), 64)
    if large:
        enough = 0.9 * specs.multiprocessors
        full = [tile for tile in large if _programs(tile, shape, rows) >= enough]
        tiles = [*full[:1], small, *large]
    else:
        tiles = [small, sized(small.rows, 128), sized(small.rows, 32)]
        tiles.append(sized(small.rows, 64, 64 if small.depth == 128 else 128))
    if invariant:
        narrowest = [] if large else [sized(small.rows, 16)]
        return list(dict.fromkeys([*tiles, *narrowest]))
    split = [_split(tile, shape, rows, specs) for tile in tiles]
    halved = split[0]._replace(parts=ceil_div(split[0].parts, 2))
    return list(dict.fromkeys([*split, halved]))


TILES = Tiles("matmul", candidates)


def _fp8_candidates(shape: Shape, rows: int, invariant: bool, specs: Specs) -> list[Tile]:
    """None has fewer than 64 outputs, for which Hopper has no FP8 instruction."""

    def sized(tile_rows: int, outputs: int, rounds_first: bool) -> Tile:
        depth = shape.fp8_group
        stage = depth * (outputs + tile_rows * (1 if rounds_first else shape.dtype.itemsize))
        # Before Hopper, one stage is in registers.
        stages = min((specs.shared_bytes - (16 << 10)) // stage + (specs.capability < 90), 4)
        tile = Tile(tile_rows, outputs, depth, min(outputs // 16, 8), stages, 1, rounds_first)
        # The widest has no registers left for summing parts.
        return tile if invariant or outputs > 128 else _split(tile, shape, rows, specs)

    def ranked(tiles: list[Tile]) -> list[Tile]:
        """Of tiles from large to small, those that fill the device come first."""
        enough = 0.9 * specs.multiprocessors
        full = [tile for tile in tiles if _programs(tile, shape, rows) * tile.parts >= enough]
        return [*full, *reversed(tiles)]

    if invariant and has_one_tile():
        return [sized(64, 64, False)]
    height = max(power_of_two(rows // shape.matrices), 16)
    # Each tile of outputs rounds its rows again, so more rows call for wider tiles.
    widest = min(4 * height, 256 if specs.capability == 90 else 128)
    widths = [outputs for outputs in (256, 128, 64) if outputs <= widest]
    within = ranked([sized(min(height, 64), outputs, False) for outputs in widths])
    tallest = min(height, 128 if shape.matrices == 1 else 64)  # Gathered rows take registers.
    first = ranked([sized(min(tallest, size), size, True) for size in (128, 64)])
    is_few = rows <= MOST_FP8_FUSED_ROWS if shape.matrices == 1 else height == 16
    return list(dict.fromkeys([*within, *first] if is_few else first))


def _sized(shape: Shape, specs: Specs, rows: int, outputs: int, depth: int | None) -> Tile:
    """With as many stages as fit, up to four. Lookups have two, as their levels are staged too."""
    is_integer = shape.bits < 16 and not shape.is_lookup
    depth = depth or _depth(shape, rows)
    scale_bits = 4 * is_integer  # A float32 scale and offset for the least group, of 16 weights.
    stage = depth * (16 * rows + (shape.bits + scale_bits) * outputs) // 8
    if specs.capability < 90:  # The stage that is being multiplied is in registers.
        fitting = _AMPERE_STAGED_BYTES // stage + 1
    else:
        fitting = (specs.shared_bytes - (2 << 10)) // stage
    stages = 2 if shape.is_lookup else min(max(fitting, 2), 4)
    return Tile(rows, outputs, depth, max(outputs // 16, 2), stages)


def _depth(shape: Shape, rows: int) -> int:
    """Few rows wait for memory, so their steps are long. Short steps of integers would have too
    few scales to load them ahead."""
    if shape.inputs % 64 or shape.is_lookup:  # These need more room.
        return 64
    if shape.bits < 16:
        return 256 if rows <= 32 else 128
    return 128 if rows <= 64 else 64


def _split(tile: Tile, shape: Shape, rows: int, specs: Specs) -> Tile:
    """Over the inputs, until each multiprocessor has about two programs."""
    wanted = min(2 * specs.multiprocessors, MOST_SPLIT_TILES) // _programs(tile, shape, rows)
    parts = min(wanted, shape.inputs // _LEAST_INPUTS_OF_A_PART, MOST_PARTS)
    return tile._replace(parts=max(parts, 1) if tile.rows <= 64 else 1)


def row_tiles(tile: Tile, matrices: int, rows: int) -> int:
    """Each matrix's rows may end in a tile that is not full."""
    return min(ceil_div(rows, tile.rows) + matrices - 1, rows)


def _programs(tile: Tile, shape: Shape, rows: int) -> int:
    return row_tiles(tile, shape.matrices, rows) * ceil_div(shape.outputs, tile.outputs)
