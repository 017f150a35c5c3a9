"""The definition of `RecurrenceSpec`, one token at a time."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.batch import NONE
from tokenmill.backends.ops import RecurrenceSpec
from tokenmill.backends.torch.cache import States
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.checkpoints.checkpoint import StoredTensor


class Recurrence(NamedTuple):
    """A `RecurrenceSpec` with its weights on the device, in float32."""

    spec: RecurrenceSpec
    offset: int
    """Of its part of a slot: `S` as [heads, key_dim, value_dim], then the convolution's latest
    inputs as [taps - 1, channels]."""
    conv_weight: Tensor
    """[channels, taps]"""
    conv_bias: Tensor | None
    log_rate: Tensor
    step_bias: Tensor
    skip: Tensor | None
    norm_weight: Tensor | None

    @classmethod
    def load(cls, spec: RecurrenceSpec, weights: Weights, states: States) -> "Recurrence":
        def joined(*parts: StoredTensor) -> Tensor:
            sizes = [part.shape[0] for part in parts]
            whole = states.slots.new_empty((sum(sizes), *parts[0].shape[1:]))
            for part, memory in zip(parts, torch.split(whole, sizes), strict=True):
                weights.floats(part, memory=memory)
            return whole

        history = (spec.conv_weights[0].shape[1] - 1) * spec.num_channels
        return cls(
            spec,
            states.reserve(spec.num_heads * spec.key_dim * spec.value_dim + history),
            joined(*spec.conv_weights),
            joined(*spec.conv_biases) if spec.conv_biases else None,
            joined(spec.log_rate),
            joined(spec.step_bias),
            None if spec.skip is None else joined(spec.skip),
            None if spec.norm is None else joined(spec.norm.weight),
        )


@opaque("scan", mutates=("out", "slots"), splits=True)
def scan(
    out: Tensor,
    slots: Tensor,
    x: Tensor,
    span_offsets: Tensor,
    sources: Tensor,
    targets: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    log_rate: Tensor,
    step_bias: Tensor,
    skip: Tensor | None,
    offset: int,
    key_dim: int,
    step_range: Sequence[float],
    is_delta: bool,
) -> None:
    """The outputs before gate and norm, in float32. Rows after the last span are padding."""
    out.zero_()
    heads, width, (channels, taps) = len(log_rate), out.shape[1], conv_weight.shape
    sizes = [key_dim * width, (taps - 1) * channels]
    own, kept_in = slots[:, offset : offset + sum(sizes)], targets.tolist()
    spans = itertools.pairwise(span_offsets.tolist())
    for (start, end), source in zip(spans, sources.tolist(), strict=True):
        if start == end:
            continue
        before = out.new_zeros(sum(sizes)) if source == NONE else own[source].clone()
        state, history = torch.split(before, sizes)
        state, rows = state.view(heads, key_dim, -1), x[start:end].float()
        inputs = torch.cat([history.view(taps - 1, channels), rows[:, :channels]])
        mixed = (inputs.unfold(0, taps, 1) * conv_weight).sum(dim=-1)
        mixed = functional.silu(mixed if conv_bias is None else mixed + conv_bias)
        v = mixed[:, -width:].reshape(len(rows), heads, 1, -1)
        keyed = mixed[:, :-width].reshape(len(rows), 2, -1, 1, key_dim)
        steps, betas = rows[:, channels + width :].tensor_split([heads], dim=1)
        steps = functional.softplus(steps + step_bias).clamp(*step_range)
        decays = torch.exp(-log_rate.exp() * steps)[..., None, None]
        gains = (betas.sigmoid() if is_delta else steps)[..., None, None]
        if is_delta:
            keyed = keyed * torch.rsqrt(keyed.square().sum(dim=-1, keepdim=True) + 1e-6)
            keyed[:, 0] *= key_dim**-0.5
        q, k = keyed.repeat_interleave(heads // keyed.shape[2], dim=2).unbind(1)
        for i, target in enumerate(kept_in[start:end]):
            state *= decays[i]
            state += k[i].mT * (gains[i] * (v[i] - k[i] @ state if is_delta else v[i]))
            out[start + i] = (q[i] @ state).flatten()
            if target != NONE:
                own[target] = torch.cat([state.flatten(), inputs[i + 1 : i + taps].flatten()])
        if skip is not None:
            out[start:end] += (v * skip[:, None, None]).flatten(1)


def gated_norm(y: Tensor, x: Tensor, layer: Recurrence) -> Tensor:
    """From the scan's outputs to the layer's. `x` holds the gates."""
    spec, (rows, width) = layer.spec, y.shape
    gates = functional.silu(x[:, spec.num_channels : spec.num_channels + width].float())
    if spec.rule == "mamba":
        y = y * gates
    if spec.norm is not None and layer.norm_weight is not None:
        groups = y.view(rows, width // spec.norm_group, spec.norm_group)
        groups = groups * torch.rsqrt(groups.square().mean(dim=-1, keepdim=True) + spec.norm.eps)
        y = groups.flatten(1) * layer.norm_weight.repeat(width // len(layer.norm_weight))
    return (y * gates if spec.rule == "delta" else y).to(x.dtype)
