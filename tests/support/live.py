"""Two models of one shape whose weights all differ, and the bits that an engine gives."""

import functools

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import TINY_LLAMA, llama_tensors
from tests.support.small_models import small_tokenizer, write_json
from tokenmill import LLM, SamplingParams

SMALL = {"num_threads": 1, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**22}
PROMPT = {"prompt_token_ids": np.random.default_rng(0).integers(4, 300, size=40).tolist()}
PARAMS = SamplingParams(max_tokens=6, logprobs=2, seed=1, ignore_eos=True)


def open_llm(model, **options):
    return LLM(model, **SMALL | options)


def run(llm, prompt=PROMPT, params=PARAMS):
    return llm.generate(prompt, params, use_tqdm=False)[0]


def bits(llm):
    """It takes no prompt logprobs, since those would keep the prompt from hitting a cache."""
    return run(llm).outputs[0]


def fresh(model, **options):
    with open_llm(model, **options) as llm:
        return bits(llm)


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    (folder / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


class Pair:
    def __init__(self, folder, **changes):
        self.config = TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 128} | changes
        self.old_tensors, self.new_tensors = (llama_tensors(self.config, seed) for seed in (0, 1))
        self.old = write(folder / "old", self.old_tensors, self.config)
        self.new = write(folder / "new", self.new_tensors, self.config)

    @functools.cached_property
    def old_bits(self):
        return fresh(self.old)

    @functools.cached_property
    def new_bits(self):
        expected = fresh(self.new)
        assert expected != self.old_bits
        return expected
