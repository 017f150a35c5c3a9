"""Repetition, presence and frequency penalties, from counts that stay on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.batch import Penalties
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.cuda.kernels.logits import LARGEST, chunk_size

_BLOCK = 256


class TokenCounts:
    """The table of `Penalties`. It takes memory from its first use."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._table: Tensor | None = None

    def bytes_for(self, vocabulary: int) -> int:
        return 4 * self._num_slots * vocabulary

    def release(self) -> None:
        self._table = None

    def penalize(self, work: Tensor, uploaded: Sequence[Tensor], last_results: Tensor) -> None:
        """`uploaded` has the fields of `Penalties`. Pending tokens are in `last_results`."""
        cleared, additions, slots, values, recent_offsets, recent_tokens = uploaded
        rows, vocabulary = work.shape
        if (table := self._table) is None:
            table = self._table = work.new_empty(self._num_slots, vocabulary, dtype=torch.int32)
        chunk = chunk_size(vocabulary)
        chunks = ceil_div(vocabulary, chunk)
        if len(cleared):
            _clear[(len(cleared), chunks)](table, cleared, vocabulary, CHUNK=chunk, num_warps=8)
        if count := len(additions) // 3:
            _count[(ceil_div(count, _BLOCK),)](table, additions, count, vocabulary, BLOCK=_BLOCK)
        _penalize[(rows, chunks)](
            *(work, table, slots, values, recent_offsets, recent_tokens, last_results),
            *(last_results.shape[1], vocabulary),
            CHUNK=chunk,
            num_warps=8,
        )


def demanding_penalties() -> Penalties:
    """For one row. They launch every kernel."""
    zero = np.zeros(1, np.int32)
    additions, offsets = np.array([[0, 0, 1]], np.int32), np.arange(2, dtype=np.int32)
    return Penalties(zero, additions, zero, np.ones((1, 3), np.float32), offsets, zero)


@triton.jit
def _clear(table: tl.tensor, slots: tl.tensor, vocabulary: tl.tensor, CHUNK: tl.constexpr) -> None:
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    row = table + tl.load(slots + tl.program_id(0)).to(tl.int64) * vocabulary
    tl.store(row + tokens, 0, tokens < vocabulary)


@triton.jit(do_not_specialize=["count"])
def _count(
    table: tl.tensor,
    additions: tl.tensor,
    count: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, triple = at < count, additions + 3 * at
    place = tl.load(triple, live, 0).to(tl.int64) * vocabulary + tl.load(triple + 1, live, 0)
    tl.atomic_add(table + place, tl.load(triple + 2, live, 0), live, sem="relaxed")


@triton.jit(do_not_specialize=["stride"])
def _penalize(
    work: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    recent_offsets: tl.tensor,
    recent_tokens: tl.tensor,
    last_results: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    entries = tl.load(table + slot.to(tl.int64) * vocabulary + tokens, tokens < vocabulary, 0)
    for at in range(tl.load(recent_offsets + row), tl.load(recent_offsets + row + 1)):
        token = tl.load(recent_tokens + at)
        pending = tl.load(last_results + (-1 - token).to(tl.int64) * stride, token < 0, 0)
        entries += tl.where(tokens == tl.where(token < 0, pending, token), 2, 0)
    places = work + row.to(tl.int64) * vocabulary + tokens
    x = tl.load(places, (entries > 0) & (tokens < vocabulary), -float("inf"))
    repetition, presence = tl.load(values + 3 * row), tl.load(values + 3 * row + 1)
    counts = (entries >> 1).to(tl.float32)
    shift = tl.where(counts > 0, presence + counts * tl.load(values + 3 * row + 2), 0.0)
    edited = tl.where(x > 0, x / repetition, x * repetition) - shift
    tl.store(places, tl.minimum(tl.maximum(edited, -LARGEST), LARGEST), x > -LARGEST)
