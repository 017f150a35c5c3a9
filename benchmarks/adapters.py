"""The `batch` workload spread over several adapters, against the base model.

`python -m benchmarks.adapters --mt-bench question.jsonl`
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import cyclopts
import numpy as np
from safetensors.numpy import save_file

from benchmarks.turns import seconds, take_turns
from benchmarks.workloads import Data, build
from tokenmill import LLM, LoRARequest, SamplingParams, TokensPrompt
from tokenmill.config.choices import Quantization


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    *,
    mt_bench: Path,
    count: int = 8,
    rank: int = 16,
    quantization: Quantization | None = None,
    rounds: int = 3,
) -> None:
    """The adapters are random, change every linear layer but the head, and are loaded beforehand.

    The base model runs in an engine without `enable_lora`. Each turn starts from an empty cache.
    """
    base = LLM(model, quantization=quantization)
    adapted = LLM(
        model, quantization=quantization, enable_lora=True, max_loras=count, max_lora_rank=rank
    )
    (batch,) = build("batch", Data(mt_bench=mt_bench), base.get_tokenizer())
    prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in batch.prompts]
    params = [
        SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        for length in batch.output_lens
    ]

    def rate(llm: LLM, adapters: list[LoRARequest] | None) -> float:
        warm_up = ["Warm up"] * len(prompts)
        llm.generate(warm_up, SamplingParams(max_tokens=1), lora_request=adapters, use_tqdm=False)
        llm.reset_prefix_cache()
        return batch.counted_tokens / seconds(
            lambda: llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        )

    with tempfile.TemporaryDirectory() as folder:
        modules = adapted.model_config.linear_modules
        adapters = [_write_adapter(Path(folder), modules, rank, n + 1) for n in range(count)]
        spread = [adapters[index % count] for index in range(len(prompts))]
        contenders = {"adapters": lambda: rate(adapted, spread), "base": lambda: rate(base, None)}
        take_turns(contenders, rounds, "tokens/s")


def _write_adapter(
    parent: Path, modules: Mapping[str, tuple[int, int]], rank: int, number: int
) -> LoRARequest:
    random, folder = np.random.default_rng(number), parent / str(number)
    names = [name for name in modules if name != "lm_head"]
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": random.standard_normal(shape, np.float32)
        / 50
        for name in names
        for half, shape in (("A", (rank, modules[name][1])), ("B", (modules[name][0], rank)))
    }
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": names}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, number, str(folder))


if __name__ == "__main__":
    cyclopts.run(main)
