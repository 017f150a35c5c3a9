"""Reserves the weights of a mixture of experts, in the form that its kernel takes."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.trace import Buffer
from tokenmill.backends.ops import MixtureSpec, Projection, RouterSpec, SigmoidScores


def reserve_experts(
    packer: Packer, spec: MixtureSpec, activation: _native.Activation
) -> Callable[[_native.Tape, Buffer, Buffer, Buffer], None]:
    """The result puts the op on a tape, given the router's logits, the input and the output."""
    ups, downs = [], []
    for mlp in spec.experts:
        up = mlp.up
        ups.append(packer.gated(mlp.gate, up) if mlp.gate else packer.matrix(up.weight, up.role))
        downs.append(packer.matrix(mlp.down.weight, mlp.down.role))
    biases = (
        _biases(packer, [part for mlp in spec.experts for part in (mlp.gate, mlp.up) if part]),
        _biases(packer, [mlp.down for mlp in spec.experts]),
    )
    clamped = (spec.clamped.alpha, spec.clamped.limit) if spec.clamped else (0.0, 0.0)
    router = _router(packer, spec.router)
    return lambda tape, logits, x, out: tape.experts(
        router, spec.first_expert, ups, downs, *biases, activation, *clamped, logits, x, out
    )


def _router(packer: Packer, spec: RouterSpec) -> _native.Router:
    scores = spec.sigmoid or SigmoidScores()
    return _native.Router(
        count=spec.weight.shape[0],
        top_k=spec.top_k,
        renormalize=spec.renormalize,
        scale=spec.scale,
        expert_scales=packer.floats(spec.expert_scales) if spec.expert_scales else None,
        sigmoid=spec.sigmoid is not None,
        selection_bias=packer.floats(scores.selection_bias) if scores.selection_bias else None,
        groups=scores.num_groups,
        top_groups=scores.top_groups,
        eps=scores.eps,
    )


def _biases(packer: Packer, parts: Sequence[Projection]) -> Floats | None:
    """Those of equally wide projections, one after another."""
    if not any(part.bias for part in parts):
        return None
    biases = np.zeros((len(parts), parts[0].weight.shape[0]), np.float32)
    for part, row in zip(parts, biases, strict=True):
        if part.bias:
            packer.floats(part.bias, row)
    return biases.reshape(-1)
