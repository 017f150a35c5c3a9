from collections.abc import Mapping

from openvino import Tensor

__version__: str

class SchedulerConfig:
    cache_size: int
    enable_prefix_caching: bool
    max_num_batched_tokens: int

class GenerationConfig:
    def __init__(self, *, max_new_tokens: int, ignore_eos: bool) -> None: ...

class GenerationOutput:
    generated_ids: list[int]

class GenerationHandle:
    def can_read(self) -> bool: ...
    def read_all(self) -> list[GenerationOutput]: ...

class ContinuousBatchingPipeline:
    def __init__(
        self,
        models_path: str,
        scheduler_config: SchedulerConfig,
        device: str,
        properties: Mapping[str, object],
    ) -> None: ...
    def add_request(
        self, request_id: int, input_ids: Tensor, generation_config: GenerationConfig
    ) -> GenerationHandle: ...
    def has_non_finished_requests(self) -> bool: ...
    def step(self) -> None: ...
