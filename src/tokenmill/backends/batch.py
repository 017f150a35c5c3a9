"""One step's inputs and outputs, as flat arrays."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T_co = TypeVar("T_co", covariant=True)

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]

NONE = -1
"""Stands for a missing value in an integer array."""


@dataclass(frozen=True, slots=True)
class ForwardBatch(Generic[T_co]):
    """The tokens of all spans, one span after another. Every array holds 32-bit integers."""

    token_ids: T_co
    """[tokens]. For a backend that overlaps steps, `~row` stands for the token of that row of the
    previous `Drawn`, which may not have been read yet."""
    positions: T_co
    """[tokens], consecutive within a span."""
    token_types: T_co
    """[tokens], 0 or 1: the text of a pair that a token is in, or its row of rotary frequencies."""
    token_slots: T_co
    """[tokens], each token's adapter slot, or NONE. Equal within a span."""
    span_offsets: T_co
    """[spans + 1]. Span `i` is the tokens from `span_offsets[i]` to `span_offsets[i + 1]`."""
    span_tables: T_co
    """[spans], each span's row of `block_tables`."""
    block_tables: T_co
    """[groups, requests, blocks]. Position `p` lives in the block at column `p // BLOCK_SIZE`."""
    logit_rows: T_co
    """[rows], the tokens whose logits are wanted, in ascending order. There may be none."""
    logit_slots: T_co
    """[rows], the adapter slots of those tokens."""


class Draws(NamedTuple):
    """What to do with each row of logits. Arrays are [rows] unless noted.

    A row is scored as the model gave it. To draw from it, apply its edits in order, then its
    mask, its temperature, `min_p`, `top_k` and `top_p`, and take the Gumbel maximum of the rest.
    """

    targets: Ints
    """The token to score, or NONE to draw one."""
    num_top: Ints
    """How many of the likeliest tokens to report, or NONE for no score at all."""
    noise_keys: NDArray[np.uint64]
    """With the token id, the only input of the Gumbel noise."""
    temperatures: Floats
    min_ps: Floats
    top_ks: Ints
    top_ps: Floats
    edit_offsets: Ints
    """[rows + 1], each row's range of the two arrays below."""
    edit_tokens: Ints
    """[edits]"""
    edit_values: Floats
    """[edits, 2], a penalty and a shift: `x` becomes `(x / penalty if x > 0 else x * penalty) +
    shift`."""
    mask_rows: Ints
    """The row of `masks` that applies, or NONE."""
    masks: NDArray[np.uint32]
    """[masks, ceil(vocabulary / 32)], a set bit for each allowed token."""


class Drawn(NamedTuple):
    """The answer to `Draws`. Scores hold a value only as far as `num_top` asked for one."""

    token_ids: Ints
    logprobs: Floats
    ranks: Ints
    top_ids: Ints
    """[rows, the largest `num_top`]"""
    top_logprobs: Floats

    @classmethod
    def blank(cls, draws: Draws) -> "Drawn":
        rows = len(draws.targets)
        top = (rows, int(draws.num_top.max(initial=0)))
        return cls(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros(rows, np.int32),
            np.zeros(top, np.int32),
            np.zeros(top, np.float32),
        )
