"""Each setting's effect on greedy decoding, worked out again from the reported logprobs."""

from collections import Counter

import pytest

from tokenmill import LLM, SamplingParams

PROMPT = [500, 600, 700, 500]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_logprobs=200) as llm:
        yield llm


def complete(llm, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 40} | settings)
    return llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0].outputs[0]


def test_frequency_and_presence_penalties_count_the_reply(llm):
    reply = complete(llm, frequency_penalty=0.3, presence_penalty=0.4, logprobs=200)
    seen = Counter()
    for token, row in zip(reply.token_ids, reply.logprobs, strict=True):
        scores = {t: s.logprob - 0.3 * seen[t] - 0.4 * (t in seen) for t, s in row.items()}
        assert token == max(scores, key=scores.get)
        seen[token] += 1
    assert reply.token_ids != complete(llm).token_ids


def test_the_repetition_penalty_matches_transformers(llm, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = network.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=40, repetition_penalty=1.1
    )
    reply = complete(llm, repetition_penalty=1.1)
    assert list(reply.token_ids) == expected[0, len(PROMPT) :].tolist()
    assert reply.token_ids != complete(llm).token_ids


def test_min_tokens_holds_back_a_biased_stop_token(llm):
    reply = complete(llm, logit_bias={2: 100}, min_tokens=5)
    assert (len(reply.token_ids), reply.token_ids[-1], reply.finish_reason) == (6, 2, "stop")
