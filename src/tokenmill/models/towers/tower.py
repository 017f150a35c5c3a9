"""What a tower is: a model of its own, whose tokens are the patches of one piece of media."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

from tokenmill.backends.batch import HIDDEN_STATES, Array, Axis, ForwardBatch, Input, Ints
from tokenmill.backends.ops import Model, NormSpec, Ops, T
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.messages.media import Media
from tokenmill.models.blocks import Block
from tokenmill.models.caches import CacheLayout
from tokenmill.models.draft_head import Tapping
from tokenmill.models.parts import PagedCache
from tokenmill.models.stage import Stage, StageSpec
from tokenmill.models.towers.images import ImageProcessor
from tokenmill.models.weights import find_all


class TowerInputs(NamedTuple):
    arrays: Mapping[str, Array]
    """By the names of `Tower.inputs`."""
    order: Ints | None = None
    """For each token of the prompt, its row of the outputs, if those are in another order."""


class TowerLayers(NamedTuple, Generic[T]):
    """What comes before a tower's blocks, and after."""

    embed: Callable[[ForwardBatch[T]], T]
    finish: Callable[[Mapping[str, T], ForwardBatch[T]], Mapping[str, T]]
    """From `HIDDEN_STATES` and what the blocks write, to the outputs that `Tower.widths` names."""


@dataclass(frozen=True)
class Tower(ABC):
    """A subclass is a frozen dataclass too, whose fields hold its weights.

    Its batch is one span. The logit rows are the last of each `num_patches / num_tokens` patches,
    so patches that merge into one token must be neighbours.
    """

    blocks: Sequence[Block]
    final_norm: NormSpec | None
    max_patches: int
    """Of one piece of media, like `max_tokens`."""
    max_tokens: int
    images: ImageProcessor | None

    overflows_float16: ClassVar[bool] = False
    """Whether its activations can exceed 65,504, so that `dtype="float16"` must not apply to it."""
    is_optional: ClassVar[bool] = False
    """Whether a model that cannot start with it, as for lack of memory, starts without it."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]:
        """What it reads besides the fields of `ForwardBatch` and the inputs of its mixers."""

    @property
    @abstractmethod
    def widths(self) -> Mapping[str, int]:
        """Of its outputs, first `MEDIA_EMBEDDINGS`. The text model's blocks find the others in
        `Step.carried`, with zeros for text."""

    @abstractmethod
    def inputs_for(self, media: Media) -> TowerInputs: ...

    @abstractmethod
    def build_ends(self, ops: Ops[T]) -> TowerLayers[T]: ...

    def tensors(self) -> Iterable[StoredTensor]:
        return {tensor.name: tensor for tensor in find_all(StoredTensor, self)}.values()

    def build(self, ops: Ops[T]) -> Model[T]:
        mixers = [mixer for block in self.blocks for mixer in block.mixers]
        needs = [m.cache if isinstance(m.cache, PagedCache) else None for m in mixers]
        layout = CacheLayout.of(needs, self.max_patches, is_scratch=True)
        caches, places = layout.for_shard(needs, range(len(needs)))
        written: Collection[str] = [name for block in self.blocks for name in block.writes]
        spec = StageSpec(
            inputs=list(dict.fromkeys([*self.inputs, *(i for m in mixers for i in m.inputs)])),
            embedding=None,
            blocks=self.blocks,
            residual_scale=1.0,
            places=places,
            caches=caches,
            final_norm=self.final_norm,
            head=None,
            tapping=Tapping.of(None, range(len(self.blocks)), len(self.blocks)),
            draft_head=None,
            carried_out=written,
        )
        program = _TowerProgram(Stage(ops, spec), self.build_ends(ops), self.widths)
        return Programs(caches, {TEXT: program})


class _TowerProgram(Generic[T]):
    def __init__(self, stage: Stage[T], ends: TowerLayers[T], outputs: Iterable[str]) -> None:
        self._stage, self._ends = stage, ends
        self.inputs = stage.inputs
        self.outputs: Mapping[str, Axis] = dict.fromkeys(outputs, "logit_row")

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        embedded = ForwardBatch(**batch.arrays, **{HIDDEN_STATES: self._ends.embed(batch)})
        return self._ends.finish(self._stage.forward(embedded), batch)
