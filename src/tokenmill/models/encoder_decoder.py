"""A decoder that reads its tower's output through cross-attention, and not as embeddings.

That output takes the first positions of a sequence, so the scheduler counts, shares and evicts its
keys and values as it does any prefix. Those positions run only the program `CROSS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic

from tokenmill.backends.batch import HIDDEN_STATES, MEDIA_EMBEDDINGS, Axis, ForwardBatch, Input
from tokenmill.backends.ops import Model, Ops, Program, T
from tokenmill.backends.programs import CROSS, TEXT, Programs
from tokenmill.config.sections import Shard, SpeechConfig
from tokenmill.errors import ConfigError
from tokenmill.models.mixers.cross_attention import CrossAttention
from tokenmill.models.stage import Stage, StageSpec
from tokenmill.models.transformer import Transformer


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Transformer):
    """Its `context_length` counts only text."""

    speech: SpeechConfig

    @property
    def position_cost(self) -> float:
        """Every token attends to the whole window, and to little else."""
        return 0.0

    def check_split(self, num_stages: int, num_ranks: int) -> None:
        if num_stages > 1:
            raise ConfigError(
                f"pipeline_parallel_size must be 1, since every layer of {self.name} reads its "
                "encoder's output; use tensor_parallel_size or data_parallel_size"
            )
        super().check_split(num_stages, num_ranks)

    def build(self, ops: Ops[T], shard: Shard) -> Model[T]:
        stage = replace(self._stage(shard), inputs=self.inputs, media=())
        width = self.stack.embedding.tokens.shape[1]
        programs: dict[str, Program[T]] = {
            TEXT: Stage(ops, stage),
            CROSS: _CrossProgram(ops, stage, width),
        }
        return Programs(stage.caches, programs)


class _CrossProgram(Generic[T]):
    """Its batches have no logit rows, so its output is empty, and is only something to wait for."""

    def __init__(self, ops: Ops[T], stage: StageSpec, width: int) -> None:
        self.inputs = [Input(MEDIA_EMBEDDINGS, "token", width)]
        self.outputs: Mapping[str, Axis] = {HIDDEN_STATES: "logit_row"}
        self._gather_rows = ops.gather_rows
        mixers = (mixer for block in stage.blocks for mixer in block.mixers)
        self._writers = [
            mixer.build_writer(ops, places)
            for mixer, places in zip(mixers, stage.places, strict=True)
            if isinstance(mixer, CrossAttention)
        ]

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        x = batch.arrays[MEDIA_EMBEDDINGS]
        for write in self._writers:
            write(x, batch)
        return {HIDDEN_STATES: self._gather_rows(x, batch.logit_rows)}
