"""`tokenmill bench latency` and `throughput`: the engine in this process, with no HTTP."""

import random
import statistics
import sys
import time
from collections.abc import Sequence

from tokenmill import LLM, RequestOutput, SamplingParams, TokensPrompt
from tokenmill.bench.datasets import Sample
from tokenmill.bench.report import Distribution, Figure, Report, progress_bar, throughput_figures
from tokenmill.bench.workload import Workload
from tokenmill.errors import ConfigError


def longest_request(llm: LLM) -> int:
    """The most tokens of prompt and reply that both the model and the cache allow."""
    return min(llm.model_config.max_model_len, llm.config.scheduler.max_request_len)


def measure_latency(
    llm: LLM, *, input_len: int, output_len: int, batch_size: int, iterations: int, warmups: int
) -> Report:
    """Time one batch from start to end, again and again, with nothing cached."""
    if input_len + output_len > longest_request(llm):
        raise ConfigError(
            f"--input-len plus --output-len is more than the {longest_request(llm)} tokens that fit"
        )
    rng = random.Random(llm.args.seed or 0)
    prompts = [_random_ids(llm, rng, input_len) for _ in range(batch_size)]
    latencies = []
    with progress_bar() as progress:
        for _ in progress.track(range(warmups + iterations), description="Batches"):
            _, seconds = _timed(llm, prompts, [output_len] * batch_size, show_progress=False)
            latencies.append(seconds)
    del latencies[:warmups]
    rate = batch_size * output_len / statistics.median(latencies)
    return Report(
        f"Latency of {llm.model_config.name}: {batch_size} x {input_len} in, {output_len} out",
        [Figure("output_throughput", "Output tokens per second, at the median", rate)],
        [Distribution("latency_ms", "Whole batch (ms)", [1000 * value for value in latencies])],
        {"latencies": latencies},
    )


def measure_throughput(
    llm: LLM, workload: Workload, samples: list[Sample], rng: random.Random
) -> Report:
    """Submit all requests at once. Tokenizing their prompts is not timed; detokenizing is."""
    encode = llm.get_tokenizer().encode
    requests = workload.choose(samples, lambda text: len(encode(text)), longest_request(llm))
    prefix = _random_ids(llm, rng, workload.prefix_len)
    prompts = [
        encode(text) if text else prefix + _random_ids(llm, rng, input_len - len(prefix))
        for text, input_len, _, _ in requests
    ]
    _timed(llm, [prompts[0][:16]], [1], show_progress=False)
    outputs, seconds = _timed(
        llm, prompts, [request.output_len for request in requests], sys.stderr.isatty()
    )
    inputs = [len(output.prompt_token_ids) for output in outputs]
    replies = [len(output.outputs[0].token_ids) for output in outputs]
    cached = sum(output.num_cached_tokens for output in outputs)
    return Report(
        f"Throughput of {llm.model_config.name}",
        throughput_figures(len(outputs), sum(inputs), sum(replies), cached, seconds),
        [
            Distribution("input_tokens", "Input tokens per request", inputs),
            Distribution("output_tokens", "Output tokens per request", replies),
        ],
    )


def _random_ids(llm: LLM, rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(min(llm.model_config.vocab_size, len(llm.get_tokenizer()))), k=count)


def _timed(
    llm: LLM, prompts: Sequence[list[int]], output_lens: Sequence[int], show_progress: bool
) -> tuple[list[RequestOutput], float]:
    batch = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in output_lens]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    outputs = llm.generate(batch, params, use_tqdm=show_progress)
    return outputs, time.perf_counter() - start
