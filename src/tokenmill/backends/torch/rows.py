"""Moves rows between axes, as from the tokens to the batch's `logit_rows`.

These ops split a compiled graph, so that each piece sees one count of rows.
"""

import torch
from torch import Tensor

from tokenmill.backends.torch.opaque import opaque, splitting


def _one_for_each(x: Tensor, rows: Tensor) -> Tensor:
    return x.new_empty((rows.shape[0], x.shape[1]))


@splitting("gather_rows", result=_one_for_each)
def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


@splitting("pool", result=_one_for_each)
def pool(x: Tensor, rows: Tensor, positions: Tensor, pooling: str) -> Tensor:
    if pooling == "last":
        return x.index_select(0, rows)
    firsts = rows - positions[rows]
    if pooling == "first":
        return x.index_select(0, firsts)
    out = _one_for_each(x, rows)
    for index, (first, last) in enumerate(torch.stack([firsts, rows], dim=1).tolist()):
        sequence = x[first : last + 1].float()
        out[index] = sequence.mean(dim=0) if pooling == "mean" else sequence.amax(dim=0)
    return out


@opaque("place_rows", mutates=("out",), splits=True)
def place_rows(out: Tensor, patches: Tensor, indices: Tensor) -> None:
    """A token that is only padding may have an index of an earlier step."""
    if len(patches):
        taken = patches.index_select(0, indices.clamp(0, len(patches) - 1))
        out.copy_(torch.where(indices[:, None] >= 0, taken, out))


@opaque("rows_ending_at", mutates=("out",), splits=True)
def rows_ending_at(out: Tensor, x: Tensor, rows: Tensor) -> None:
    """`out` is [rows, count, width]. A row that is only padding has too few before it."""
    steps = torch.arange(1 - out.shape[1], 1, device=x.device)
    out.copy_(x[(rows[:, None] + steps).clamp(min=0)])
