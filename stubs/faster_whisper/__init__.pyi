from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

__version__: str

class Segment:
    text: str

class WhisperModel:
    def __init__(
        self, path: str, *, device: str, compute_type: str, cpu_threads: int, num_workers: int = 1
    ) -> None: ...
    def transcribe(
        self, audio: NDArray[np.float32], **options: object
    ) -> tuple[Iterable[Segment], object]: ...

class BatchedInferencePipeline:
    def __init__(self, model: WhisperModel) -> None: ...
    def transcribe(
        self, audio: NDArray[np.float32], **options: object
    ) -> tuple[Iterable[Segment], object]: ...
