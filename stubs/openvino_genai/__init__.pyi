from collections.abc import Mapping, Sequence

from openvino import Tensor

__version__: str

class SchedulerConfig:
    cache_size: int
    enable_prefix_caching: bool
    max_num_batched_tokens: int

class GenerationConfig:
    def __init__(self, *, max_new_tokens: int, ignore_eos: bool) -> None: ...

class PerfMetrics:
    def get_num_prefix_cache_hit_tokens(self) -> int: ...

class EncodedGenerationResult:
    perf_metrics: PerfMetrics
    m_generation_ids: list[list[int]]

class ContinuousBatchingPipeline:
    def __init__(
        self,
        models_path: str,
        scheduler_config: SchedulerConfig,
        device: str,
        properties: Mapping[str, object],
    ) -> None: ...
    def generate(
        self, input_ids: Sequence[Tensor], generation_config: Sequence[GenerationConfig]
    ) -> list[EncodedGenerationResult]: ...
