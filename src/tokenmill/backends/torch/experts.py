"""A mixture of experts on a device, and its arithmetic in plain PyTorch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.ops import Activation, MixtureSpec, Projection, SigmoidScores
from tokenmill.backends.torch.activations import ACTIVATIONS
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.backends.torch.weights.matrix import AnyMatrix, Matrix, as_fields, from_fields
from tokenmill.checkpoints.checkpoint import StoredTensor


class Router(NamedTuple):
    """A `RouterSpec` with its weights on the device, in float32."""

    weight: Tensor
    top_k: int
    renormalize: bool
    bias: Tensor | None = None
    scale: float = 1.0
    expert_scales: Tensor | None = None
    sigmoid: bool = False
    selection_bias: Tensor | None = None
    num_groups: int = 1
    top_groups: int = 1
    eps: float = 0.0


class Mixture(NamedTuple):
    """A `MixtureSpec` on the device."""

    router: Router
    stacks: Sequence[AnyMatrix]
    """Any gates, then the up and the down projections."""
    biases: Sequence[Tensor | None]
    """[experts, outputs], for each stack."""
    activation: Activation
    clamped: tuple[float, float] | None = None
    """The alpha and the limit of a `ClampedSwiglu`."""
    first_expert: int = 0


def load_mixture(weights: Weights, spec: MixtureSpec, dtype: torch.dtype) -> Mixture:
    def exact(tensor: StoredTensor | None) -> Tensor | None:
        return None if tensor is None else weights.floats(tensor, torch.float32)

    def biases(parts: Sequence[Projection]) -> Tensor | None:
        if all(part.bias is None for part in parts):
            return None
        stack = router.weight.new_zeros((len(parts), parts[0].weight.shape[0]), dtype=dtype)
        for index, part in enumerate(parts):
            if part.bias is not None:
                weights.floats(part.bias, memory=stack[index])
        return stack

    routing, scores = spec.router, spec.router.sigmoid or SigmoidScores(eps=0)
    router = Router(
        weights.floats(routing.weight, torch.float32),
        routing.top_k,
        routing.renormalize,
        exact(routing.bias),
        float(routing.scale),
        exact(routing.expert_scales),
        routing.sigmoid is not None,
        exact(scores.selection_bias),
        scores.num_groups,
        scores.top_groups,
        float(scores.eps),
    )
    each = ([part for part in (mlp.gate, mlp.up, mlp.down) if part] for mlp in spec.experts)
    kinds = list(zip(*each, strict=True))
    return Mixture(
        router,
        [weights.stack([part.weight for part in parts]) for parts in kinds],
        [biases(parts) for parts in kinds],
        spec.experts[0].activation,
        (float(spec.clamped.alpha), float(spec.clamped.limit)) if spec.clamped else None,
        spec.first_expert,
    )


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's weights and the experts that they are for, both [tokens, top_k]."""
    logits = functional.linear(x.float(), router.weight, router.bias)
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(dim=-1)
    keys = logits if router.num_groups == 1 else scores
    if router.selection_bias is not None:
        keys = scores + router.selection_bias
    if router.num_groups > 1:
        size = keys.shape[1] // router.num_groups
        groups = keys.reshape(keys.shape[0], router.num_groups, size)
        ranks = _best_first(groups.topk(2).values.sum(dim=-1)).argsort(dim=-1)
        keys = torch.where(ranks[..., None] < router.top_groups, groups, -math.inf).flatten(1)
    chosen = _best_first(keys)[:, : router.top_k]
    weights = scores.gather(1, chosen)
    if router.renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + router.eps)
    weights = weights * router.scale
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[chosen]
    return weights, chosen


def mix(x: Tensor, weights: Tensor, chosen: Tensor, mixture: Mixture) -> Tensor:
    """The weighted sum of the chosen experts."""
    out, own = torch.empty_like(x), chosen - mixture.first_expert
    stacks = as_tensors(mixture.stacks)
    _mix(out, x, weights, own, *stacks, mixture.biases, mixture.activation, mixture.clamped)
    return out


def as_tensors(stacks: Sequence[AnyMatrix]) -> tuple[list[Tensor], list[Tensor | None]]:
    """An `opaque` op takes no named tuples, so it gets the `values`, and the other fields."""
    return [stack.values for stack in stacks], [f for stack in stacks for f in as_fields(stack)]


def as_stacks(values: Sequence[Tensor], grids: Sequence[Tensor | None]) -> list[AnyMatrix]:
    """The inverse of `as_tensors`."""
    size = len(grids) // len(values)
    return [from_fields(stack, grids[size * i : size * (i + 1)]) for i, stack in enumerate(values)]


def _best_first(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)


@opaque("mix_experts", mutates=("out",), splits=True)
def _mix(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    values: Sequence[Tensor],
    grids: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    activation: str,
    clamped: Sequence[float] | None,
) -> None:
    stacks, activate = as_stacks(values, grids), ACTIVATIONS[activation]

    def project(x: Tensor, stack: int, expert: int) -> Tensor:
        matrix, bias = stacks[stack].select(expert), biases[stack]
        y = matrix.multiply(x) if isinstance(matrix, Matrix) else x @ matrix.dense(x.dtype).T
        return y if bias is None else y + bias[expert]

    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in sorted(set(chosen.flatten().tolist()) & set(range(len(values[0])))):
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        first = project(x[rows], 0, expert)
        if len(stacks) == 2:
            inner = activate(first)
        elif clamped is None:
            inner = activate(first) * project(x[rows], 1, expert)
        else:
            alpha, limit = clamped
            gate, up = first.clamp(max=limit), project(x[rows], 1, expert).clamp(-limit, limit)
            inner = gate * torch.sigmoid(alpha * gate) * (up + 1)
        total[rows] += project(inner, -1, expert) * weights[rows, places, None]
    out.copy_(total)
