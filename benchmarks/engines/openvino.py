"""OpenVINO GenAI's continuous batching pipeline, with its prefix cache on."""

import itertools

import numpy as np
from openvino import Tensor
from openvino_genai import (
    ContinuousBatchingPipeline,
    GenerationConfig,
    SchedulerConfig,
    __version__,
)

from benchmarks.job import Batch, Job, common_length

_TOKENS_PER_STEP = 512


class OpenVinoRunner:
    """It reports no cache hits. But a step that leaves a prompt unfinished was full, so counting
    those steps gives `prompt_tokens`, short by less than one step for each batch."""

    def __init__(self, job: Job) -> None:
        self.version, self.prompt_tokens = __version__, 0
        config = SchedulerConfig()
        config.enable_prefix_caching = True
        config.max_num_batched_tokens = _TOKENS_PER_STEP
        config.cache_size = 4  # GB
        properties = {"INFERENCE_NUM_THREADS": job.threads}
        self._pipeline = ContinuousBatchingPipeline(job.model, config, "CPU", properties)
        self._primed: list[int] = []
        self._ids = itertools.count()

    def generate(self, batch: Batch) -> list[list[int]]:
        # Requests that arrive together do not share a prefix unless it is cached already.
        prefix = batch.prompts[0][: common_length(batch.prompts)]
        if len(batch.prompts) > 1 and prefix and prefix != self._primed:
            self._submit([prefix], [1])
            self._primed = prefix
        return self._submit(batch.prompts, batch.output_lens)

    def _submit(self, prompts: list[list[int]], output_lens: list[int]) -> list[list[int]]:
        handles = [
            self._pipeline.add_request(
                next(self._ids),
                Tensor(np.array([prompt], np.int64)),
                GenerationConfig(max_new_tokens=count, ignore_eos=True),
            )
            for prompt, count in zip(prompts, output_lens, strict=True)
        ]
        answering = 0
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            earlier, answering = answering, sum(handle.can_read() for handle in handles)
            if answering < len(handles):
                self.prompt_tokens += _TOKENS_PER_STEP - earlier
        return [handle.read_all()[0].generated_ids for handle in handles]
