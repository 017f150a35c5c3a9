"""tokenmill, through its public interface."""

import json

from benchmarks.job import Batch, Job
from tokenmill import LLM, SamplingParams, TokensPrompt, __version__


class TokenmillRunner:
    def __init__(self, job: Job) -> None:
        self.version, self.prompt_tokens = __version__, 0
        self._llm = LLM(job.model, **{"num_threads": job.threads, **json.loads(job.options)})

    def generate(self, batch: Batch) -> list[list[int]]:
        outputs = self._llm.generate(
            [TokensPrompt(prompt_token_ids=prompt) for prompt in batch.prompts],
            [
                SamplingParams(temperature=0, max_tokens=n, ignore_eos=True)
                for n in batch.output_lens
            ],
            use_tqdm=False,
        )
        cached = sum(output.num_cached_tokens for output in outputs)
        self.prompt_tokens += sum(map(len, batch.prompts)) - cached
        return [output.outputs[0].token_ids for output in outputs]
