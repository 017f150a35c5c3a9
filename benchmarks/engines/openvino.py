"""OpenVINO GenAI's continuous batching pipeline, with its prefix cache on."""

import numpy as np
from openvino import Tensor
from openvino_genai import (
    ContinuousBatchingPipeline,
    GenerationConfig,
    SchedulerConfig,
    __version__,
)

from benchmarks.job import Batch, Job, common_length


class OpenVinoRunner:
    def __init__(self, job: Job) -> None:
        self.version, self.prompt_tokens = __version__, 0
        config = SchedulerConfig()
        config.enable_prefix_caching = True
        config.max_num_batched_tokens = 512
        config.cache_size = 4  # GB
        properties = {"INFERENCE_NUM_THREADS": job.threads}
        self._pipeline = ContinuousBatchingPipeline(job.model, config, "CPU", properties)
        self._primed: list[int] = []

    def generate(self, batch: Batch) -> list[list[int]]:
        # Requests that arrive together do not share a prefix unless it is cached already.
        prefix = batch.prompts[0][: common_length(batch.prompts)]
        if len(batch.prompts) > 1 and prefix and prefix != self._primed:
            self._submit([prefix], [1])
            self._primed = prefix
        return self._submit(batch.prompts, batch.output_lens)

    def _submit(self, prompts: list[list[int]], output_lens: list[int]) -> list[list[int]]:
        results = self._pipeline.generate(
            [Tensor(np.array([prompt], np.int64)) for prompt in prompts],
            [GenerationConfig(max_new_tokens=count, ignore_eos=True) for count in output_lens],
        )
        cached = sum(result.perf_metrics.get_num_prefix_cache_hit_tokens() for result in results)
        self.prompt_tokens += sum(map(len, prompts)) - cached
        return [result.m_generation_ids[0] for result in results]
