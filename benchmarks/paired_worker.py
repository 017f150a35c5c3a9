"""One side of `benchmarks.paired`. It uses only public names, so that any release can run it.

It reads a `Job`, and then answers each batch name on standard input with a line of JSON.
"""

import hashlib
import json
import sys
import time

from benchmarks.job import Batch, Job
from tokenmill import LLM, SamplingParams, TokensPrompt


def run(llm: LLM, batch: Batch, logprobs: int | None) -> tuple[float, str]:
    """Tokens per second from an empty prefix cache, and a digest of every token and logprob."""
    prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in batch.prompts]
    params = [
        SamplingParams(seed=index, max_tokens=length, ignore_eos=True, logprobs=logprobs)
        for index, length in enumerate(batch.output_lens)
    ]
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    rate = batch.counted_tokens / (time.perf_counter() - began)
    replies = [(list(o.outputs[0].token_ids), o.outputs[0].logprobs) for o in outputs]
    return rate, hashlib.sha256(repr(replies).encode()).hexdigest()


if __name__ == "__main__":
    job = Job.from_json(input())
    engine = LLM(job.model, **{"num_threads": job.threads, **json.loads(job.options)})
    batches = {batch.name: batch for batch in job.batches}
    for line in sys.stdin:
        name, count = json.loads(line)
        print(json.dumps(run(engine, batches[name], count)), flush=True)
