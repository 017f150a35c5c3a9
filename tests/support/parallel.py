"""Requests that use every feature at once, for comparing several workers with one."""

import numpy as np

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA, write_llama
from tokenmill import SamplingParams, StructuredOutputsParams
from tokenmill.lora.request import LoRARequest

LAYERS = {"num_hidden_layers": 4, "max_position_embeddings": 2**16}
FEATURES = {
    "num_threads": 1,
    "max_num_batched_tokens": 48,
    "enable_lora": True,
    "max_loras": 1,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
}
ENDLESS = SamplingParams(max_tokens=60_000, ignore_eos=True, temperature=0)


class Traffic:
    def __init__(self, folder):
        self.model = write_llama(folder / "model", **LAYERS)
        modules = llama_modules(TINY_LLAMA | LAYERS)
        first, second = (
            LoRARequest(str(n), n, write_adapter(folder / str(n), modules, seed=n)) for n in (1, 2)
        )
        rng = np.random.default_rng(0)
        common = rng.integers(100, 40_000, 70).tolist()
        digits = StructuredOutputsParams(regex="[0-9]{12}")
        self.requests = [
            ([5], {"temperature": 0}, None),
            (common, {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "n": 2}, None),
            ([*common[:40], 7, 8], {"temperature": 0, "prompt_logprobs": 1}, None),
            (common, {"seed": 2}, first),
            (common[:20], {"seed": 3, "structured_outputs": digits}, second),
            ([11, 12] * 9, {"temperature": 0, "logit_bias": {11: 50.0}}, None),  # Draws drafts.
            (rng.integers(100, 40_000, 130).tolist(), {"seed": 4, "top_k": 20}, None),
        ]

    def bits(self, llm, which=slice(None)):
        prompts, settings, adapters = zip(*self.requests[which], strict=True)
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(max_tokens=14, logprobs=2, **each) for each in settings],
            lora_request=list(adapters),
            use_tqdm=False,
        )
        return [
            (output.prompt_logprobs, [(list(c.token_ids), c.logprobs) for c in output.outputs])
            for output in outputs
        ]


def prompt_scores(llm, prompt, **options):
    """The logprob of each token after the first."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate(prompt, params, use_tqdm=False, **options)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([scores[token].logprob for token, scores in pairs])
