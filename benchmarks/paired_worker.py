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
    params = [
        SamplingParams(seed=index, max_tokens=length, ignore_eos=True, logprobs=logprobs)
        for index, length in enumerate(batch.output_lens)
    ]
    replies: list[object] = []

    def generate(turn: Batch) -> list[list[int]]:
        prompts = [TokensPrompt(prompt_token_ids=prompt) for prompt in turn.prompts]
        outputs = [each.outputs[0] for each in llm.generate(prompts, params, use_tqdm=False)]
        replies.extend((list(output.token_ids), output.logprobs) for output in outputs)
        return [list(output.token_ids) for output in outputs]

    llm.reset_prefix_cache()
    began = time.perf_counter()
    batch.play(generate)
    rate = batch.counted_tokens / (time.perf_counter() - began)
    return rate, hashlib.sha256(repr(replies).encode()).hexdigest()


if __name__ == "__main__":
    job = Job.from_json(input())
    engine = LLM(job.model, **{"num_threads": job.threads, **json.loads(job.options)})
    batches = {batch.name: batch for batch in job.batches}
    for line in sys.stdin:
        name, count = json.loads(line)
        print(json.dumps(run(engine, batches[name], count)), flush=True)
