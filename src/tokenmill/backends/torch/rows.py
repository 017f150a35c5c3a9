"""From a row for each token to a row for each of the batch's `logit_rows`.

These ops split a compiled graph, so that each piece sees one count of rows.
"""

import torch
from torch import Tensor

from tokenmill.backends.torch.opaque import splitting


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
