"""Requests that use every per-request feature, for comparing engines bit by bit."""

import numpy as np

from tokenmill import SamplingParams, StructuredOutputsParams

WORDS = [260, 284, 288, 314]
"""' the', ' and', ' to' and ' is'. Biased towards these, a random model repeats itself."""
FEW = dict.fromkeys(WORDS, 14.0)
DIGITS = {"type": "array", "items": {"enum": [1, 22, "on"]}, "minItems": 6, "maxItems": 9}
SETTINGS = [
    {"temperature": 0},
    {"seed": 0, "logit_bias": FEW, "prompt_logprobs": 1},
    {"seed": 1, "logit_bias": FEW, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
    {"seed": 2, "logit_bias": FEW, "frequency_penalty": 0.1, "presence_penalty": 0.3, "n": 2},
    {"seed": 3, "logit_bias": FEW, "min_tokens": 14, "stop_token_ids": WORDS[:1]},
    {"seed": 4, "logit_bias": FEW, "min_tokens": 12, "stop": [" to is", " is the", "and and"]},
    {"seed": 5, "allowed_token_ids": WORDS, "bad_words": [" the and"]},
    {"seed": 6, "structured_outputs": StructuredOutputsParams(json=DIGITS)},
]


def mixed_requests(max_tokens=32):
    """(prompt, params) pairs, whose prompts share their first half or so."""
    rng = np.random.default_rng(0)
    common = rng.integers(100, 40_000, 60).tolist()
    lengths = [3, 40, 100, 21, 70, 48, 9, 33]
    return [
        (
            {"prompt_token_ids": common[: n // 2] + rng.choice(WORDS, n - n // 2).tolist()},
            SamplingParams(max_tokens=max_tokens, logprobs=2, **settings),
        )
        for n, settings in zip(lengths, SETTINGS, strict=True)
    ]


def bits(llm, requests, **options):
    prompts, params = map(list, zip(*requests, strict=True))
    return [
        (
            output.prompt_logprobs,
            [(list(c.token_ids), c.text, c.logprobs, c.finish_reason) for c in output.outputs],
        )
        for output in llm.generate(prompts, params, use_tqdm=False, **options)
    ]
