"""The native sampler against the reference, and the reference against probability."""

import numpy as np
import pytest
import torch

from tests.support.ops import Subject, make_batch
from tokenmill.backends.batch import NONE, SamplingBatch
from tokenmill.backends.noise import noise_key
from tokenmill.backends.torch.sampler import sample

pytestmark = pytest.mark.usefixtures("instruction_set")


def make_draws(rows, *, seed=0, edits=(), masks=None, **settings):
    def column(name, default, dtype):
        return np.broadcast_to(settings.get(name, default), rows).astype(dtype)

    return SamplingBatch(
        targets=column("target", NONE, np.int32),
        num_top=column("num_top", NONE, np.int32),
        noise_keys=np.array([noise_key(seed, row) for row in range(rows)], np.uint64),
        temperatures=column("temperature", 1, np.float32),
        min_ps=column("min_p", 0, np.float32),
        top_ks=column("top_k", 0, np.int32),
        top_ps=column("top_p", 1, np.float32),
        edit_offsets=np.arange(rows + 1, dtype=np.int32) * len(edits),
        edit_tokens=np.array([token for token, *_ in edits] * rows, np.int32),
        edit_values=np.array([rest for _, *rest in edits] * rows, np.float32).reshape(-1, 2),
        mask_rows=np.arange(rows, dtype=np.int32) if masks is not None else column("", -1, "i4"),
        masks=np.zeros((0, 0), np.uint32) if masks is None else masks,
    )


def native_sample(logits, draws, mode="raw_logprobs"):
    runner = Subject().start(
        lambda ops: lambda batch, x: ops.gather_rows(x, batch.logit_rows),
        logits.shape[1],
        logprobs_mode=mode,
    )
    batch = make_batch((0, 0, len(logits)), logit_rows=range(len(logits)))
    return runner.run(batch, draws, logits)()


def assert_agree(logits, draws, mode="raw_logprobs"):
    actual, expected = (
        native_sample(logits, draws, mode),
        sample(torch.from_numpy(logits), draws, mode),
    )
    for name in ("token_ids", "ranks", "top_ids"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name in ("logprobs", "top_logprobs"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)
    return actual


@pytest.mark.parametrize(
    ("vocabulary", "mode"),
    [
        *((size, "raw_logprobs") for size in (5, 33, 3001)),
        *((5, "raw_logits"), (33, "processed_logits"), (333, "processed_logprobs")),
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_random_settings(vocabulary, ties, mode):
    rng, rows = np.random.default_rng(vocabulary), 120
    logits = 2 * rng.standard_normal((rows, vocabulary), np.float32)
    masks = rng.integers(2**32, size=(rows, -(-vocabulary // 32)), dtype=np.uint32) | 1
    draws = make_draws(
        rows,
        target=rng.choice([NONE, NONE, NONE, 3], rows),
        num_top=rng.choice([NONE, 0, 1, 5], rows),
        temperature=rng.choice([0, 0.3, 1, 2], rows),
        min_p=rng.choice([0, 0, 0.05, 1], rows),
        top_k=rng.choice([0, 0, 1, 2, 40, 5000], rows),
        top_p=rng.choice([1, 0.93, 0.47, 1e-9], rows),
        edits=[(1, 1.0, 3.0), (1, 1.3, -0.5), (4, 0.5, 0.0), (2, 1.0, -1e30)],
        masks=masks if vocabulary != 33 else None,
    )
    assert_agree(logits.round() if ties else logits, draws, mode)


def check_timestamp_rule(agree, vocabulary, first, rows):
    """Some rows' timestamps together outweigh their best other token, though none does alone."""
    rng = np.random.default_rng(vocabulary)
    logits = rng.standard_normal((rows, vocabulary), np.float32)
    logits[:, first:] -= np.logaddexp.reduce(logits[:, first:], axis=1, keepdims=True) - 9
    logits[:, 2] = 9 + np.resize([0.01, -0.01, -0.01, -0.01], rows)
    logits[:, 0] = 20
    masks = np.full((rows, -(-vocabulary // 32)), 2**32 - 1, np.uint32)
    masks[:, 0] -= 1
    firsts = np.resize(np.array([first, first, 0, first], np.int32), rows)
    draws = make_draws(rows, temperature=0, masks=masks)._replace(first_timestamps=firsts)
    best = first + logits[:, first:].argmax(axis=1)
    assert (
        agree(logits, draws).token_ids.tolist() == np.where(np.arange(rows) % 2, best, 2).tolist()
    )


@pytest.mark.parametrize(("vocabulary", "first"), [(9, 5), (64, 32), (51865, 50364)])
def test_timestamps_win_by_their_total_probability(vocabulary, first):
    check_timestamp_rule(assert_agree, vocabulary, first, rows=8)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.25, 0.15, 0.07, 0.03]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.0049, 0.0009]),
        ({"top_k": 3}, [0.5, 0.25, 0.15, 0, 0]),
        ({"top_p": 0.7}, [0.5, 0.25, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.1}, [0.5, 0.25, 0.15, 0.07, 0]),
    ],
)
def test_tokens_are_drawn_at_their_probability(settings, weights):
    logits = np.tile(np.log(np.array([0.5, 0.25, 0.15, 0.07, 0.03], np.float32)), (600, 1))
    drawn = [native_sample(logits, make_draws(600, seed=s, **settings)) for s in range(20)]
    counts = np.bincount(np.concatenate([d.token_ids for d in drawn]), minlength=5)
    expected = counts.sum() * np.array(weights) / sum(weights)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 1e30])
def test_logits_that_are_not_finite_still_give_an_allowed_token(temperature):
    logits = np.array([[np.nan] * 3, [np.inf, 0, np.inf], [-np.inf] * 3], np.float32)
    draws = make_draws(3, temperature=temperature, top_p=0.5, masks=np.full((3, 1), 4, np.uint32))
    assert assert_agree(logits, draws).token_ids.tolist() == [2, 2, 2]
