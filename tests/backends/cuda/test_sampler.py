"""Sampling on the device against its definition."""

import numpy as np
import pytest
import torch

from tests.backends.test_sampling import check_timestamp_rule, make_draws
from tests.support.cuda import exhaustive, subject
from tests.support.ops import make_batch
from tokenmill.backends.batch import NONE
from tokenmill.backends.noise import uniforms
from tokenmill.backends.torch.sampler import sample

pytestmark = pytest.mark.usefixtures("no_warm_up")


def assert_agree(logits, draws):
    runner = subject("float32").start(
        lambda ops: lambda batch, x: ops.gather_rows(x, batch.logit_rows), logits.shape[1]
    )
    batch = make_batch((0, 0, len(logits)), logit_rows=range(len(logits)))
    actual, expected = runner.run(batch, draws, logits)(), sample(torch.from_numpy(logits), draws)
    for name in ("token_ids", "ranks", "top_ids"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    # In float64, since over a real vocabulary the reference's own sum is less exact than the bound.
    exact = torch.from_numpy(logits).double().log_softmax(dim=1).numpy()
    for row, count in enumerate(draws.num_top):
        if count != NONE:
            tokens = [actual.token_ids[row], *actual.top_ids[row, :count]]
            reported = [actual.logprobs[row], *actual.top_logprobs[row, :count]]
            np.testing.assert_allclose(reported, exact[row, tokens], atol=1e-5)
    return actual


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("vocabulary", "rows"),
    [
        (5, 12),
        (333, 24),
        (9001, 12),
        pytest.param(3001, 200, marks=exhaustive),
        pytest.param(128256, 12, marks=exhaustive),
    ],
)
def test_random_settings(vocabulary, rows, ties):
    rng = np.random.default_rng([vocabulary, ties])
    logits = 2 * rng.standard_normal((rows, vocabulary), np.float32)
    masks = rng.integers(2**32, size=(rows, -(-vocabulary // 32)), dtype=np.uint32) | 1
    draws = make_draws(
        rows,
        target=rng.choice([NONE] * 5 + [3], rows),
        num_top=rng.choice([NONE, 0, 1, 5], rows),
        temperature=rng.choice([0, 0.3, 1, 2], rows),
        min_p=rng.choice([0, 0, 0, 0.05, 1], rows),
        top_k=rng.choice([0, 0, 1, 2, 40, 5000], rows),
        top_p=rng.choice([1, 0.93, 0.47, 1e-9], rows),
        edits=[(1, 1.0, 3.0), (1, 1.3, -0.5), (4, 0.5, 0.0), (2, 1.0, -1e30)],
        masks=masks if vocabulary != 333 else None,
    )
    assert_agree(logits.round() if ties else logits, draws)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 3}, 3),
        ({"top_p": 0.5}, 3),
        ({"top_k": 4, "top_p": 0.5}, 2),
        ({"min_p": 0.8}, 4),
    ],
)
def test_a_cut_keeps_exactly_the_tokens_above_it(settings, kept):
    logits = np.tile(np.log(np.array([20, 19, 18, 17, 15, 11], np.float32)), (24, 1))
    drawn = assert_agree(logits, make_draws(24, **settings))
    assert set(drawn.token_ids.tolist()) == set(range(kept))


def test_edits_of_one_token_apply_in_order_however_many_there_are():
    rng = np.random.default_rng(0)
    edits = [(rng.integers(40), rng.uniform(0.5, 2), rng.uniform(-2, 2)) for _ in range(150)]
    logits = rng.standard_normal((6, 40), np.float32)
    assert_agree(logits, make_draws(6, edits=edits, temperature=3))


def test_the_noise_of_a_rare_token_has_all_its_digits():
    draws = make_draws(2)
    logits = np.full((2, 9001), -100, np.float32)
    for row, margin in enumerate([1e-4, -1e-4]):
        noise = -np.log1p(-uniforms(int(draws.noise_keys[row]), 9001))
        ends = noise.argmin(), noise.argmax()
        logits[row, ends] = np.log(noise[list(ends)]) + np.array([margin, 0])
    assert_agree(logits, draws)


def test_every_token_can_be_reported():
    logits = np.array([[0.0, -0.0, 1, -1, 0.0, 1, -3]], np.float32)
    drawn = assert_agree(logits, make_draws(1, num_top=7, target=1))
    assert drawn.top_ids.tolist() == [[2, 5, 0, 1, 4, 3, 6]]


@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 1e30])
def test_logits_that_are_not_finite_still_give_an_allowed_token(temperature):
    logits = np.array([[np.nan] * 3, [np.inf, 0, np.inf], [-np.inf] * 3], np.float32)
    draws = make_draws(3, temperature=temperature, top_p=0.5, masks=np.full((3, 1), 4, np.uint32))
    assert assert_agree(logits, draws).token_ids.tolist() == [2, 2, 2]


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_other_logprobs_modes(mode):
    rng, rows = np.random.default_rng(0), 8
    logits = 2 * rng.standard_normal((rows, 333), np.float32)
    draws = make_draws(
        rows,
        target=[3] + [NONE] * 7,
        num_top=4,
        temperature=[0, 0, 0.5, 0.5, 2, 1, 1, 0.7],
        top_k=[0, 2, 1, 2, 0, 0, 0, 40],
        top_p=[1, 1, 1, 1, 1, 0.3, 1, 0.9],
        min_p=[0, 0, 0, 0, 0, 0, 0.6, 0],
        edits=[(1, 1.0, 3.0), (1, 1.3, -0.5)],
        masks=rng.integers(2**32, size=(rows, 11), dtype=np.uint32),
    )
    runner = subject("float32", logprobs_mode=mode).start(
        lambda ops: lambda batch, x: ops.gather_rows(x, batch.logit_rows), 333
    )
    actual = runner.run(make_batch((0, 0, rows), logit_rows=range(rows)), draws, logits)()
    expected = sample(torch.from_numpy(logits), draws, mode)
    assert np.isinf(expected.top_logprobs).any() == ("processed" in mode)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_timestamps_win_by_their_total_probability():
    check_timestamp_rule(assert_agree, 9001, 5003, rows=4)
