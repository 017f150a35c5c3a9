"""A mixture of experts, with tokens grouped by expert on the device."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import gated, sum_parts
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.cuda.kernels.product import group_rows, multiply
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.weights import Matrix


@opaque("triton_experts", mutates=("out",))
def mix_experts(
    out: Tensor,
    x: Tensor,
    router_logits: Tensor,
    values: Sequence[Tensor],
    grids: Sequence[Tensor | None],
    top_k: int,
    renormalize: bool,
    activation: str,
    invariant: bool,
) -> None:
    """The gate, up and down stacks come as their `values`, and their other fields."""
    gate, up, down = (Matrix(stack, *grids[3 * i : 3 * i + 3]) for i, stack in enumerate(values))
    tokens, count = router_logits.shape
    choices = x.new_empty(tokens, top_k, dtype=torch.int32)
    shares = x.new_empty(tokens, top_k, dtype=torch.float32)
    _route[(tokens,)](
        *(choices, shares, router_logits),
        COUNT=count,
        BLOCK=power_of_two(count),
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        num_warps=1,
    )
    groups, rows, width = group_rows(choices, count), tokens * top_k, up.values.shape[1]
    both, inner = x.new_empty(rows, 2 * width), x.new_empty(rows, width)
    multiply(both[:, :width], x, gate, invariant, groups=groups)
    multiply(both[:, width:], x, up, invariant, groups=groups)
    gated(inner, both, activation)
    answers = x.new_empty(rows, out.shape[1])
    multiply(answers, inner, down, invariant, groups=groups)
    sum_parts(out, answers.view(tokens, top_k, out.shape[1]), shares)


@triton.jit
def _route(
    choices: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, every = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(logits + token * COUNT + every, every < COUNT, 0.0).to(tl.float32)
    # Even a row of NaNs must choose experts that exist and differ.
    scores = tl.where(every < COUNT, tl.where(scores > -1e30, scores, -1e30), -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    ranks = tl.full([BLOCK], TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = tl.min(tl.where(scores == tl.max(scores, 0), every, BLOCK), 0)
        ranks = tl.where(every == best, rank, ranks)
        scores = tl.where(every == best, -float("inf"), scores)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        weights = tl.where(chosen, weights, 0.0)
    tl.store(choices + token * TOP_K + ranks, every, chosen)
    tl.store(shares + token * TOP_K + ranks, weights / tl.sum(weights, 0), chosen)
