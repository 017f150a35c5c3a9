"""Several one-thread workers against one thread, on the `batch` workload.

`python -m benchmarks.parallel MODEL --mt-bench question.jsonl`
"""

import statistics
import time
from pathlib import Path
from typing import Literal

import cyclopts

from benchmarks.workloads import Data, build
from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.config.choices import LoadFormat, Quantization

Layout = Literal["one", "threads", "stages", "ranks", "replicas"]


def main(
    model: str,
    *,
    mt_bench: Path,
    layouts: tuple[Layout, ...] = ("one", "stages", "ranks", "replicas"),
    ways: int = 2,
    rounds: int = 3,
    quantization: Quantization | None = None,
    load_format: LoadFormat = "auto",
) -> None:
    """Each round runs every layout once, from an empty prefix cache. The first is the baseline."""

    def load(layout: Layout) -> LLM:
        def size(kind: Layout) -> int:
            return ways if layout == kind else 1

        return LLM(
            model,
            quantization=quantization,
            load_format=load_format,
            num_threads=size("threads"),
            pipeline_parallel_size=size("stages"),
            tensor_parallel_size=size("ranks"),
            data_parallel_size=size("replicas"),
        )

    engines = {layout: load(layout) for layout in layouts}
    (batch,) = build("batch", Data(mt_bench=mt_bench), engines[layouts[0]].get_tokenizer())
    prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in batch.prompts]
    params = [
        SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        for length in batch.output_lens
    ]
    rates: dict[Layout, list[float]] = {layout: [] for layout in layouts}
    for _ in range(rounds):
        for layout, llm in engines.items():
            llm.generate("Warm up", SamplingParams(max_tokens=2), use_tqdm=False)
            llm.reset_prefix_cache()
            start = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            rates[layout].append(sum(batch.output_lens) / (time.perf_counter() - start))
    baseline = statistics.median(rates[layouts[0]])
    for layout, measured in rates.items():
        rate = statistics.median(measured)
        spread = f"({min(measured):.1f} to {max(measured):.1f})"
        print(f"{layout:9}{rate:7.1f} tokens/s {spread}, {rate / baseline:.2f}x")


if __name__ == "__main__":
    cyclopts.run(main)
