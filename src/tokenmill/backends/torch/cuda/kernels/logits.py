"""What is done to a row of logits before a draw: its edits, its mask and its cuts."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two

LARGEST = tl.constexpr(1e30)
"""As in the reference sampler."""


def chunk_size(vocabulary: int) -> int:
    """The logits that a program holds at a time. It does not depend on the batch."""
    return min(max(power_of_two(vocabulary), 256), 4096)


def copy_masked(work: Tensor, logits: Tensor, mask_rows: Tensor, masks: Tensor) -> None:
    """Into float32, where exactly the forbidden tokens are minus infinity."""
    rows, vocabulary = logits.shape
    chunk = chunk_size(vocabulary)
    _copy_masked[(rows, ceil_div(vocabulary, chunk))](
        work, logits, mask_rows, masks, vocabulary, CHUNK=chunk, num_warps=8
    )


def edit(work: Tensor, offsets: Tensor, tokens: Tensor, values: Tensor) -> None:
    _edit[(work.shape[0],)](work, offsets, tokens, values, work.shape[1], BLOCK=64)


def prefer_timestamps(work: Tensor, firsts: Tensor) -> None:
    """See `SamplingBatch.first_timestamps`."""
    rows, vocabulary = work.shape
    _prefer_timestamps[(rows,)](work, firsts, vocabulary, CHUNK=chunk_size(vocabulary), num_warps=8)


def find_floors(
    floors: Tensor,
    work: Tensor,
    temperatures: Tensor,
    min_ps: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
) -> None:
    """The lowest logit that each row keeps. Rows that are greedy or uncut are left alone."""
    rows, vocabulary = work.shape
    _find_floors[(rows,)](
        *(floors, work, temperatures, min_ps, top_ks, top_ps, vocabulary),
        CHUNK=2 * chunk_size(vocabulary),
        num_warps=16,
    )


@triton.jit
def load_logits(row: tl.tensor, tokens: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """Finite within the vocabulary, and minus infinity after it."""
    x = tl.load(row + tokens, tokens < vocabulary, 0.0).to(tl.float32)
    x = tl.minimum(tl.where(x > -LARGEST, x, -LARGEST), LARGEST)
    return tl.where(tokens < vocabulary, x, -float("inf"))


@triton.jit
def _copy_masked(
    work: tl.tensor,
    logits: tl.tensor,
    mask_rows: tl.tensor,
    masks: tl.tensor,
    vocabulary: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * vocabulary
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = load_logits(logits + start, tokens, vocabulary)
    mask_row = tl.load(mask_rows + tl.program_id(0))
    if mask_row >= 0:
        mask = masks + mask_row.to(tl.int64) * tl.cdiv(vocabulary, 32)
        words = tl.load(mask + tokens // 32, tokens < vocabulary, 0)
        x = tl.where((words >> tokens % 32) & 1 > 0, x, -float("inf"))
    tl.store(work + start + tokens, x, tokens < vocabulary)


@triton.jit
def _edit(
    work: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    end = tl.load(offsets + row + 1)
    for first in range(tl.load(offsets + row), end, BLOCK):
        at = first + lanes
        live = at < end
        token = tl.load(tokens + at, live, 0)
        penalty, shift = (
            tl.load(values + 2 * at, live, 1.0),
            tl.load(values + 2 * at + 1, live, 0.0),
        )
        places = work + row.to(tl.int64) * vocabulary + token
        # Edits of one token take turns.
        earlier = (lanes[None, :] < lanes[:, None]) & (token[None, :] == token[:, None])
        turns = tl.where(live, tl.sum(earlier.to(tl.int32), 1), -1)
        for turn in range(tl.max(turns, 0) + 1):
            x = tl.load(places, turns == turn, -float("inf"))
            edited = tl.where(x > 0, x / penalty, x * penalty) + shift
            edited = tl.minimum(tl.maximum(edited, -LARGEST), LARGEST)
            tl.debug_barrier()  # several threads may hold one edit
            tl.store(places, edited, x >= -LARGEST)
            tl.debug_barrier()


@triton.jit
def _survey(
    row: tl.tensor,
    vocabulary: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    WEIGH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or weight of the logits from `pivot` up, their lowest, and the highest other."""
    measure = tl.full([CHUNK], 0, tl.float32)
    above = tl.full([CHUNK], float("inf"), tl.float32)
    below = tl.full([CHUNK], -float("inf"), tl.float32)
    for first in range(0, vocabulary, CHUNK):
        tokens = first + tl.arange(0, CHUNK)
        x = tl.load(row + tokens, tokens < vocabulary, -float("inf"))
        kept = x >= pivot
        measure += tl.where(kept, tl.exp((x - peak) / temperature) if WEIGH else 1.0, 0.0)
        above = tl.where(kept, tl.minimum(above, x), above)
        below = tl.where(kept, below, tl.maximum(below, x))
    return tl.sum(measure, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _prefer_timestamps(
    work: tl.tensor, firsts: tl.tensor, vocabulary: tl.tensor, CHUNK: tl.constexpr
) -> None:
    first = tl.load(firsts + tl.program_id(0))
    if first == 0:
        return
    row = work + tl.program_id(0).to(tl.int64) * vocabulary
    beyond, one = tl.full([], float("inf"), tl.float32), tl.full([], 1, tl.float32)
    best = _survey(row, first, beyond, beyond, one, False, CHUNK)[2]
    if _survey(row + first, vocabulary - first, -LARGEST * one, best, one, True, CHUNK)[0] > 1:
        for start in range(0, first, CHUNK):
            tokens = start + tl.arange(0, CHUNK)
            tl.store(row + tokens, -beyond, tokens < first)


@triton.jit
def _cut(
    row: tl.tensor,
    vocabulary: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    needed: tl.tensor,
    WEIGH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps the `needed` count or weight, if that is above `floor`.

    A bisection whose bounds move on to logits that occur, so that it ends in few passes.
    """
    ceiling = peak
    while floor < ceiling:
        pivot = 0.5 * floor + 0.5 * ceiling
        pivot = tl.where((pivot > floor) & (pivot <= ceiling), pivot, ceiling)
        measure, above, below = _survey(row, vocabulary, pivot, peak, temperature, WEIGH, CHUNK)
        enough = (measure >= needed) & (measure > 0)
        floor, ceiling = tl.where(enough, above, floor), tl.where(enough, ceiling, below)
    return floor


@triton.jit
def _find_floors(
    floors: tl.tensor,
    work: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    vocabulary: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    temperature, min_p = tl.load(temperatures + index), tl.load(min_ps + index)
    top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
    counted = (top_k > 0) & (top_k < vocabulary)
    if (temperature <= 0) | ~(counted | (min_p > 0) | (top_p < 1)):
        return
    row, beyond = work + index.to(tl.int64) * vocabulary, tl.full([], float("inf"), tl.float32)
    peak = _survey(row, vocabulary, beyond, beyond, temperature, False, CHUNK)[2]
    # No noise lifts a weight of 1e-13 above one of 1, and all such together weigh nothing.
    floor = peak + temperature * tl.log(tl.maximum(min_p, 1e-13))
    if counted:
        floor = _cut(row, vocabulary, floor, peak, temperature, top_k.to(tl.float32), False, CHUNK)
    if top_p < 1:
        total = _survey(row, vocabulary, floor, peak, temperature, True, CHUNK)[0]
        floor = _cut(row, vocabulary, floor, peak, temperature, top_p * total, True, CHUNK)
    tl.store(floors + index, floor)
