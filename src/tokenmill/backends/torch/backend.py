"""Runs a model's `forward` eagerly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenmill.backends.batch import Drawn, Draws, ForwardBatch, Ints
from tokenmill.backends.ops import AttentionSpec, Model
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.sampler import sample
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, StepLimits
from tokenmill.errors import ConfigError, EngineStoppedError

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class TorchBackend:
    """Computes in float32 unless a 16-bit `dtype` is named, since it is the reference."""

    def __init__(self, config: BackendConfig) -> None:
        if config.quantization:
            raise ConfigError(f"quantization={config.quantization!r} needs backend='cpu'")
        self._dtype = _DTYPES.get(config.dtype, torch.float32)
        self._num_threads = config.num_threads
        self.ops = TorchOps(self._dtype)
        self.arithmetic = f"torch {torch.__version__}, {self._dtype}"

    def block_bytes(self, specs: Sequence[AttentionSpec]) -> int:
        numbers = sum(2 * BLOCK_SIZE * spec.num_kv_heads * spec.head_dim for spec in specs)
        return numbers * self._dtype.itemsize

    def start(self, model: Model[Tensor], limits: StepLimits, num_blocks: int) -> "TorchRunner":
        for spec in model.attention_specs:
            shape = (2, num_blocks * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim)
            self.ops.caches.append(torch.empty(shape, dtype=self._dtype))
        return TorchRunner(model, self.ops.caches, self._num_threads)


class TorchRunner:
    def __init__(self, model: Model[Tensor], caches: Sequence[Tensor], num_threads: int) -> None:
        self._caches = caches
        self._model: Model[Tensor] | None = model
        self._num_threads = num_threads

    def run(self, batch: ForwardBatch[Ints], draws: Draws) -> Drawn:
        if self._model is None:
            raise EngineStoppedError("the engine is closed")
        # The thread count belongs to the whole process, so it is only borrowed.
        outside = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)
        try:
            with torch.inference_mode():
                return sample(self._model.forward(as_tensors(batch)), draws)
        finally:
            torch.set_num_threads(outside)

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            blocks = cache.view(2, -1, BLOCK_SIZE, *cache.shape[2:])
            blocks[:, target] = blocks[:, source]

    def close(self) -> None:
        self._model, self._caches = None, ()


def as_tensors(batch: ForwardBatch[Ints]) -> ForwardBatch[Tensor]:
    return ForwardBatch(
        token_ids=torch.from_numpy(batch.token_ids),
        positions=torch.from_numpy(batch.positions),
        span_offsets=torch.from_numpy(batch.span_offsets),
        span_tables=torch.from_numpy(batch.span_tables),
        block_tables=torch.from_numpy(batch.block_tables),
        logit_rows=torch.from_numpy(batch.logit_rows),
    )
