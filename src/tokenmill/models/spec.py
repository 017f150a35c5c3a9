"""What start-up needs from a model family."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, Protocol, runtime_checkable

from tokenmill.backends.batch import Input
from tokenmill.backends.ops import CacheSpec, MixtureSpec, Model, Ops, T
from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.config.sections import (
    CacheRules,
    MediaRules,
    PoolingConfig,
    Shard,
    SpeechConfig,
    Task,
)
from tokenmill.models.towers.tower import Tower


class ModelSpec(Protocol):
    """A checked description of a model, with its weights still on disk."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def task(self) -> Task: ...

    @property
    def pooling(self) -> PoolingConfig | None: ...

    @property
    def linear_modules(self) -> Mapping[str, tuple[int, int]]: ...

    @property
    def token_tables(self) -> Mapping[Literal["embedding", "head"], StoredTensor]:
        """The matrices with a row for each token. A model that pools has no head."""

    @property
    def cache_rules(self) -> CacheRules:
        """The same for every shard."""

    @property
    def inputs(self) -> Sequence[Input]:
        """What a worker must put into each batch, besides the fields of `ForwardBatch`."""

    @property
    def position_cost(self) -> float:
        """An estimate for `SchedulerConfig`."""

    @property
    def tower(self) -> Tower | None:
        """Each worker of the first stage loads all of it."""

    @property
    def media_rules(self) -> MediaRules | None:
        """None exactly when `tower` is."""

    @property
    def num_experts(self) -> int:
        """The fewest in any layer whose experts ranks can deal out, or 0 if there is none."""

    def check_split(self, num_stages: int, num_ranks: int) -> None:
        """Raise `ConfigError`, with the sizes that work, if the model does not divide so."""

    def tensors(self, shard: Shard) -> Iterable[StoredTensor]:
        """What `build` would load, each once."""

    def mixtures(self, shard: Shard) -> Sequence[MixtureSpec]:
        """The layers of routed experts that `build` would ask its `Ops` for."""

    def build(self, ops: Ops[T], shard: Shard) -> Model[T]: ...


@runtime_checkable
class Measured(Protocol):
    """A `ModelSpec` that tells the shapes of its caches without being built."""

    @property
    def caches(self) -> Sequence[CacheSpec]: ...

    @property
    def state_width(self) -> int: ...


@runtime_checkable
class Borrowed(Protocol):
    """A `ModelSpec` whose layers another library defines. It runs eagerly, in PyTorch."""

    library: str
    """Its name and version."""

    @property
    def updatable(self) -> Mapping[str, StoredTensor]:
        """Stand-ins for the tensors in its weight table, by the library's names."""

    @property
    def parameters(self) -> Collection[str]:
        """Those of them that are trained."""

    @property
    def aliases(self) -> Mapping[str, str]:
        """From the other names of tied ones."""

    @property
    def settings(self) -> Mapping[str, object]:
        """Its config, as the library reads it."""

    def convert(self, checkpoint: Checkpoint | None) -> Mapping[str, StoredTensor]:
        """Read all of `updatable`, from another checkpoint or from its own."""


@runtime_checkable
class Transcribes(Protocol):
    """A `ModelSpec` that takes speech."""

    @property
    def speech(self) -> SpeechConfig: ...


def speech_of(spec: ModelSpec) -> SpeechConfig | None:
    return spec.speech if isinstance(spec, Transcribes) else None


def ties_head(spec: ModelSpec) -> bool:
    tables = spec.token_tables
    return "head" in tables and tables["head"].name == tables["embedding"].name


def all_tensors(spec: ModelSpec, shard: Shard) -> Iterable[StoredTensor]:
    """With those of the tower, if the shard has it."""
    return [*spec.tensors(shard), *(spec.tower.tensors() if spec.tower and not shard.stage else ())]
