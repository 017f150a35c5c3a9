"""One stream of a mixture of experts, against Transformers: `python -m benchmarks.experts`.

A rate is that of decoding alone: the time of a reply of one token is taken off.
"""

import functools
from collections.abc import Callable

import cyclopts
import torch
from transformers import AutoModelForCausalLM

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.config.choices import Quantization
from tokenmill.config.machine import Machine


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    *,
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16"),
    implementations: tuple[str, ...] = ("eager", "grouped_mm"),
    quantization: Quantization | None = None,
    tokens: int = 32,
    rounds: int = 3,
) -> None:
    """Transformers runs in each of `dtypes`, with each of its `implementations` of experts."""
    torch.set_num_threads(Machine().num_threads())
    llm = LLM(model, quantization=quantization, enable_prefix_caching=False, max_model_len=4096)
    prompt = llm.get_tokenizer().encode("The history of the printing press begins")

    def ours(count: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        llm.generate(TokensPrompt(prompt_token_ids=prompt), params, use_tqdm=False)

    def rate(generate: Callable[[int], None]) -> float:
        generate(2)
        return tokens / (seconds(lambda: generate(tokens + 1)) - seconds(lambda: generate(1)))

    contenders = {"tokenmill": functools.partial(rate, ours)}
    for dtype in dtypes:
        for name, theirs in _transformers(model, dtype, implementations, prompt).items():
            contenders[f"Transformers, {dtype}, {name}"] = functools.partial(rate, theirs)
    take_turns(contenders, rounds, "tokens/s")


def _transformers(
    model: str, dtype: str, implementations: tuple[str, ...], prompt: list[int]
) -> dict[str, Callable[[int], None]]:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(implementation: str, count: int) -> None:
        """A bare greedy loop, which spares it the overhead of `generate`."""
        network.set_experts_implementation(implementation)
        ids, cache = torch.tensor([prompt]), None
        with torch.inference_mode():
            for _ in range(count):
                output = network(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                ids, cache = output.logits.argmax(-1), output.past_key_values

    return {name: functools.partial(generate, name) for name in implementations}


if __name__ == "__main__":
    cyclopts.run(main)
