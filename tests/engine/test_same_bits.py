"""Same request, same bits: nothing about how a request is run may change what it gets."""

import numpy as np
import pytest

from tests.support.traffic import bits
from tokenmill import LLM, SamplingParams

SETTINGS = [
    {"temperature": 0},
    {"seed": 0},
    {"seed": 7, "temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2},
    {"seed": 8, "min_p": 0.05, "frequency_penalty": 0.5, "presence_penalty": 0.3, "n": 2},
    {"temperature": 0, "prompt_logprobs": 1, "logit_bias": {11: 4.0}},
    {"seed": 9, "top_p": 0.5},
]
TINY_BLOCK_BYTES = 4096


def make_requests(lengths, max_tokens):
    """Prompts that share their first half or so."""
    rng = np.random.default_rng(0)
    common = rng.integers(100, 40_000, max(lengths)).tolist()
    return [
        (
            {"prompt_token_ids": common[: n // 2] + rng.integers(100, 40_000, n - n // 2).tolist()},
            SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=2, **settings),
        )
        for n, settings in zip(lengths, SETTINGS, strict=True)
    ]


def alone(model, requests, **options):
    with LLM(model, num_threads=1, enable_prefix_caching=False, **options) as llm:
        return [bits(llm, [request])[0] for request in requests]


@pytest.fixture(
    scope="module",
    params=[{}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}],
    ids=["auto", "bfloat16", "int8", "int4"],
)
def baseline(request, tiny_model):
    requests = make_requests([1, 400, 130, 33, 70, 250], max_tokens=40)
    return request.param, requests, alone(tiny_model, requests, **request.param)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": False},
        {"num_threads": 3},
        {"max_num_batched_tokens": 1, "num_threads": 2},
        {"max_num_batched_tokens": 37, "max_num_seqs": 3, "num_threads": 5},
    ],
    ids=str,
)
def test_batches_chunks_threads_and_cache_hits_change_no_bit(tiny_model, baseline, options):
    weights, requests, expected = baseline
    with LLM(tiny_model, **weights, **options) as llm:
        assert bits(llm, requests) == expected
        assert bits(llm, requests[::-1]) == expected[::-1]
        (again,) = llm.generate(requests[1][0], SamplingParams(max_tokens=0))
    assert again.num_cached_tokens == (399 if options.get("enable_prefix_caching", True) else 0)


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_changes_no_bit(tiny_model, baseline, caching):
    weights, requests, expected = baseline
    memory = 30 * TINY_BLOCK_BYTES
    with LLM(
        tiny_model, kv_cache_memory_bytes=memory, enable_prefix_caching=caching, **weights
    ) as llm:
        # The short prompts are all admitted at once, and their replies outgrow the cache.
        order = [0] * 14 + [3, 4, *range(len(requests))]
        assert bits(llm, [requests[index] for index in order]) == [expected[i] for i in order]
        assert llm.stats().num_preemptions > 2


@pytest.mark.slow
def test_a_real_model_has_the_same_bits_in_a_crowd(smol_model):
    requests = make_requests([1, 140, 40, 17, 20, 60], max_tokens=8)
    with LLM(smol_model, max_num_batched_tokens=29, num_threads=3) as llm:
        assert bits(llm, requests) == alone(smol_model, requests)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_prefix_that_ends_within_a_block_is_reused(tiny_model, backend):
    first, second = ([*range(100, 127), *range(tail, tail + 9)] for tail in (500, 600))
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    with LLM(tiny_model, backend=backend) as llm:
        (cold,) = llm.generate(second, params)
        llm.reset_prefix_cache()
        llm.generate(first, params)
        (warm,) = llm.generate(second, params)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 27)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert warm.outputs[0].cumulative_logprob == pytest.approx(
        cold.outputs[0].cumulative_logprob, abs=1e-4
    )
