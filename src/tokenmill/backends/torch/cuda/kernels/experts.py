"""A mixture of experts, with tokens grouped by expert on the device."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import activate, sum_parts
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.cuda.kernels.matmul.product import group_rows, multiply
from tokenmill.backends.torch.experts import Mixture, as_stacks, as_tensors
from tokenmill.backends.torch.opaque import opaque


def mix_experts(x: Tensor, router_logits: Tensor, mixture: Mixture, invariant: bool) -> Tensor:
    router, out = mixture.router, x.new_empty(x.shape)
    choices = x.new_empty((x.shape[0], router.top_k), dtype=torch.int32)
    shares = x.new_empty((x.shape[0], router.top_k), dtype=torch.float32)
    _choose(
        choices,
        shares,
        router_logits,
        router.selection_bias,
        router.expert_scales,
        router.sigmoid,
        router.num_groups,
        router.top_groups,
        router.renormalize,
        router.eps,
        router.scale,
        mixture.first_expert,
        mixture.stacks[0].values.shape[0],
    )
    stacks, form = as_tensors(mixture.stacks), (mixture.activation, mixture.clamped)
    _mix(out, x, choices, shares, *stacks, mixture.biases, *form, invariant)
    return out


@opaque("triton_route", mutates=("choices", "shares"))
def _choose(
    choices: Tensor,
    shares: Tensor,
    logits: Tensor,
    selection_bias: Tensor | None,
    expert_scales: Tensor | None,
    sigmoid: bool,
    num_groups: int,
    top_groups: int,
    renormalize: bool,
    eps: float,
    scale: float,
    first_expert: int,
    num_held: int,
) -> None:
    """Choices count from `first_expert`. Those that are not held here get a share of zero."""
    tokens, count = logits.shape
    _route[(tokens,)](
        *(choices, shares, logits, selection_bias, expert_scales),
        *(eps, scale, first_expert, num_held),
        SIGMOID=sigmoid,
        GROUPS=num_groups,
        GROUP_BLOCK=power_of_two(num_groups),
        SIZE=count // num_groups,
        BLOCK=power_of_two(count // num_groups),
        TOP_GROUPS=top_groups,
        TOP_K=choices.shape[1],
        RENORMALIZE=renormalize,
        num_warps=1,
    )


@opaque("triton_experts", mutates=("out",))
def _mix(
    out: Tensor,
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    values: Sequence[Tensor],
    grids: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    activation: str,
    clamped: Sequence[float] | None,
    invariant: bool,
) -> None:
    *inward, down = as_stacks(values, grids)
    (count, width, _), rows = inward[0].values.shape, choices.numel()
    groups = group_rows(choices, count)
    both, inner = x.new_empty(rows, len(inward) * width), x.new_empty(rows, width)
    for columns, stack, bias in zip(both.chunk(len(inward), dim=1), inward, biases, strict=False):
        multiply(columns, x, stack, invariant, bias=bias, groups=groups)
    activate(inner, both, activation, clamped)
    answers = x.new_empty(rows, out.shape[1])
    multiply(answers, inner, down, invariant, bias=biases[-1], groups=groups)
    sum_parts(out, answers.view(*choices.shape, out.shape[1]), shares)


@triton.jit
def _ranks(keys: tl.tensor, indices: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The place of each of the TOP largest keys, and TOP for the others."""
    ranks = tl.full(keys.shape, TOP, tl.int32)
    for rank in range(TOP):
        best = tl.min(tl.where(keys == tl.max(keys), indices, 2**30))
        ranks = tl.where(indices == best, rank, ranks)
        keys = tl.where(indices == best, -float("inf"), keys)
    return ranks


@triton.jit(do_not_specialize=["first_expert", "num_held"])
def _route(
    choices: tl.tensor,
    shares: tl.tensor,
    router_logits: tl.tensor,
    selection_bias: "tl.tensor | None",
    expert_scales: "tl.tensor | None",
    eps: tl.tensor,
    scale: tl.tensor,
    first_expert: tl.tensor,
    num_held: tl.tensor,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, groups, members = tl.program_id(0), tl.arange(0, GROUP_BLOCK), tl.arange(0, BLOCK)
    inside = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    experts = tl.where(inside, groups[:, None] * SIZE + members[None, :], GROUPS * SIZE)
    logits = tl.load(router_logits + token * GROUPS * SIZE + experts, inside, 0.0).to(tl.float32)
    # Even a row of NaNs must choose experts that exist and differ.
    logits = tl.where(inside, tl.where(logits > -1e30, logits, -1e30), -float("inf"))
    keys = logits
    if SIGMOID:
        weights = 1 / (1 + tl.exp(tl.minimum(-logits, 87.0)))
        if GROUPS > 1:
            keys = weights
        if selection_bias is not None:
            keys = weights + tl.load(selection_bias + experts, inside, 0.0)
        keys = tl.where(inside, tl.where(keys > -1e30, keys, -1e30), -float("inf"))
    else:
        weights = tl.exp(logits - tl.max(logits))
    if GROUPS > 1:
        largest = tl.max(keys, 1)
        at = tl.min(tl.where(keys == largest[:, None], members[None, :], BLOCK), 1)
        second = tl.max(tl.where(members[None, :] == at[:, None], -float("inf"), keys), 1)
        kept = _ranks(largest + second, groups, TOP_GROUPS) < TOP_GROUPS
        keys = tl.where(kept[:, None], keys, -float("inf"))
    ranks = _ranks(keys, experts, TOP_K)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        weights /= tl.sum(tl.where(chosen, weights, 0.0)) + eps
    elif not SIGMOID:
        weights /= tl.sum(weights)
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts, inside, 0.0)
    own = experts - first_expert
    weights = tl.where((own >= 0) & (own < num_held), weights, 0.0)
    tl.store(choices + token * TOP_K + ranks, own, chosen)
    tl.store(shares + token * TOP_K + ranks, weights, chosen)
