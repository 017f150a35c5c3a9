"""`Ops.mixture` against its formula in NumPy. It is run like the suites of `op_suites`."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.ops import error, projection, stored, tokens, weights
from tokenmill.backends.ops import ClampedSwiglu, MixtureSpec, MlpSpec, RouterSpec, SigmoidScores

WIDTH, INNER, ROUTER_WIDTH = 40, 21, 24


def vector(count, seed):
    return stored(weights(count, seed=seed) / 4)


def make_spec(count, top_k, *, gated=True, biased=False, clamped=None, renormalize=True, **router):
    def part(outputs, inputs, seed):
        plain = projection(weights(outputs, inputs, seed=seed))
        return replace(plain, bias=vector(outputs, seed)) if biased else plain

    mlps = [
        MlpSpec(
            part(INNER, WIDTH, 3 * index) if gated else None,
            part(INNER, WIDTH, 3 * index + 1),
            part(WIDTH, INNER, 3 * index + 2),
            "silu" if gated else "relu2",
        )
        for index in range(count)
    ]
    routing = RouterSpec(stored(weights(count, ROUTER_WIDTH) / 4), top_k, renormalize, **router)
    return MixtureSpec(routing, mlps, clamped)


CASES = {
    "sigmoid": make_spec(5, 2, renormalize=False, sigmoid=SigmoidScores(), scale=2.5),
    "selection bias": make_spec(19, 3, sigmoid=SigmoidScores(vector(19, 1), eps=0.5)),
    "groups": make_spec(15, 4, gated=False, sigmoid=SigmoidScores(vector(15, 1), 5, 2)),
    "biases": make_spec(4, 2, biased=True, clamped=ClampedSwiglu(1.702, 0.8), bias=vector(4, 2)),
    "expert scales": make_spec(6, 2, gated=False, biased=True, expert_scales=vector(6, 3)),
}


def piece(spec):
    """The router reads a projection of the experts' input that rounds nothing: some columns."""

    def build(ops):
        select = ops.linear(replace(projection(np.eye(ROUTER_WIDTH, WIDTH, 3, "f2")), role="exact"))
        layer = ops.mixture(spec)
        return lambda batch, x: layer(x, select(x, batch.lora_slots))

    return build


def inputs(rows):
    """Exact in every float format."""
    return weights(rows, WIDTH, seed=7).astype(np.float32) / 8


def _floats(tensor, default=0.0):
    return default if tensor is None else tensor.read_float32().astype(np.float64)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _weights_of_one_row(router, x):
    logits = _floats(router.weight) @ x + _floats(router.bias)
    scores = keys = np.exp(logits) / np.exp(logits).sum()
    if form := router.sigmoid:
        scores = _sigmoid(logits)
        groups = (scores + _floats(form.selection_bias)).reshape(form.num_groups, -1)
        groups[np.argsort(-np.sort(groups)[:, -2:].sum(axis=1))[form.top_groups :]] = -np.inf
        keys = groups.ravel()
    scores = np.where(keys >= np.sort(keys)[-router.top_k], scores, 0)
    if router.renormalize:
        scores /= scores.sum() + (form.eps if form else 0)
    return scores * router.scale * _floats(router.expert_scales, 1.0)


def formula(spec, x):
    def apply(part, x):
        return x @ _floats(part.weight).T + _floats(part.bias)

    def expert(mlp):
        up = apply(mlp.up, x)
        if mlp.gate is None:
            return apply(mlp.down, np.maximum(up, 0) ** 2)
        gate, alpha = apply(mlp.gate, x), 1
        if form := spec.clamped:
            assert (gate > form.limit).any()
            assert (up < -form.limit).any()
            gate, alpha = np.minimum(gate, form.limit), form.alpha
            up = np.clip(up, -form.limit, form.limit) + 1
        return apply(mlp.down, gate * _sigmoid(alpha * gate) * up)

    shares = np.array([_weights_of_one_row(spec.router, row[3 : 3 + ROUTER_WIDTH]) for row in x])
    held = enumerate(spec.experts, spec.first_expert)
    return sum(shares[:, index, None] * expert(mlp) for index, mlp in held)


class MixtureSuite:
    @pytest.mark.parametrize("case", CASES)
    def test_a_mixture_is_its_formula_in_any_batch(self, subject, case):
        runner, x = subject.start(piece(CASES[case]), WIDTH), inputs(9)
        whole = runner.forward(tokens(9), x)
        assert error(whole, formula(CASES[case], x)) < 3 * subject.product_bound
        assert runner.forward(tokens(1), x[4:5]).tobytes() == whole[4].tobytes()

    def test_experts_that_are_not_held_add_nothing(self, subject):
        spec = replace(CASES["expert scales"], first_expert=2)
        spec, x = replace(spec, experts=spec.experts[2:4]), inputs(9)
        runner, expected = subject.start(piece(spec), WIDTH), formula(spec, x)
        assert error(runner.forward(tokens(9), x), expected) < 3 * subject.product_bound
        elsewhere = x[~expected.any(axis=1)]
        assert len(elsewhere)
        assert not runner.forward(tokens(len(elsewhere)), elsewhere).any()

    def test_a_row_of_nans_spoils_no_other_row_of_a_grouped_mixture(self, subject):
        runner, x = subject.start(piece(CASES["groups"]), WIDTH), inputs(3)
        clean = runner.forward(tokens(3), x)
        x[1] = np.nan
        assert runner.forward(tokens(3), x)[::2].tobytes() == clean[::2].tobytes()
