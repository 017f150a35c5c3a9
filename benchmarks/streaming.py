"""The `batch` workload through HTTP against offline: `python -m benchmarks.streaming --help`."""

import asyncio
import statistics
import time
from pathlib import Path

from cyclopts import App
from openai import AsyncOpenAI

from benchmarks.job import Batch
from benchmarks.serving import serving
from benchmarks.workloads import Data, build
from tokenmill import LLM, SamplingParams
from tokenmill.config.choices import Quantization

TEMPERATURE, TOP_P = 0.8, 0.95

app = App(name="python -m benchmarks.streaming", version_flags=())


@app.default
def compare(
    *,
    mt_bench: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    quantization: Quantization = "int8",
    repeats: int = 3,
) -> None:
    """Alternate greedy offline runs with streamed, sampled runs through the `openai` client."""
    llm = LLM(model, quantization=quantization, enable_prefix_caching=False)
    (batch,) = build("batch", Data(mt_bench=mt_bench), llm.get_tokenizer())
    shares = []
    flags = f"--quantization={quantization}", "--no-enable-prefix-caching"
    with llm, serving(model, *flags) as server:
        for _ in range(repeats):
            offline, streamed = (
                run_offline(llm, batch),
                asyncio.run(run_streamed(f"{server.url}/v1", model, batch)),
            )
            shares.append(streamed / offline)
            print(f"offline {offline:.1f}, streamed {streamed:.1f} tokens/s: {shares[-1]:.1%}")
    print(f"median {statistics.median(shares):.1%}")


def run_offline(llm: LLM, batch: Batch) -> float:
    params = [
        SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
        for length in batch.output_lens
    ]
    start = time.perf_counter()
    outputs = llm.generate(batch.prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds


async def run_streamed(url: str, model: str, batch: Batch) -> float:
    async def count_tokens(prompt: list[int], length: int) -> int:
        stream = await client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=length,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        return sum([chunk.usage.completion_tokens async for chunk in stream if chunk.usage])

    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        start = time.perf_counter()
        counts = await asyncio.gather(*map(count_tokens, batch.prompts, batch.output_lens))
        return sum(counts) / (time.perf_counter() - start)


if __name__ == "__main__":
    app()
