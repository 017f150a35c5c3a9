"""Each `logprobs_mode`, against Transformers' logits and its own processors."""

import numpy as np
import pytest
import torch
import transformers

from tests.support.families import CONFIGS, random_network, save
from tests.support.live import PROMPT, open_llm, run
from tokenmill import SamplingParams
from tokenmill.errors import InvalidRequestError

SETTINGS = {"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 30, "top_p": 0.8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    network = random_network(CONFIGS["llama"])
    ids = torch.tensor([PROMPT["prompt_token_ids"]])
    with torch.no_grad():
        logits = network(ids).logits[0]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    return save(network, tmp_path_factory.mktemp("llama")), logits, processors(ids, logits[-1:])[0]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_modes(model, backend, mode):
    path, logits, processed = model
    params = SamplingParams(max_tokens=1, logprobs=-1, prompt_logprobs=0, seed=3, **SETTINGS)
    with open_llm(path, backend=backend, max_logprobs=-1) as llm:
        token_ids, fingerprint = run(llm, PROMPT, params).outputs[0].token_ids, llm.fingerprint
    with open_llm(path, backend=backend, max_logprobs=-1, logprobs_mode=mode) as llm:
        output = run(llm, PROMPT, params)
        assert llm.fingerprint != fingerprint
        with pytest.raises(InvalidRequestError, match="logprobs_mode"):
            run(llm, PROMPT, SamplingParams(n=2, use_beam_search=True))
    assert output.outputs[0].token_ids == token_ids
    last = processed if "processed" in mode else logits[-1]
    if "logprobs" in mode:
        last, logits = last.log_softmax(-1), logits.log_softmax(-1)
    (reported,) = output.outputs[0].logprobs
    np.testing.assert_allclose([reported[id_].logprob for id_ in range(320)], last, atol=0.02)
    ids = PROMPT["prompt_token_ids"][1:]
    scores = [at[id_].logprob for id_, at in zip(ids, output.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(scores, logits[range(len(ids)), ids], atol=0.02)
