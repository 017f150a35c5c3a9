"""What start-up and the worker need from a backend."""

from collections.abc import Sequence
from typing import Protocol

from tokenmill.backends.batch import Drawn, Draws, ForwardBatch, Ints
from tokenmill.backends.ops import AttentionSpec, Model, Ops, T
from tokenmill.config.sections import StepLimits


class Runner(Protocol):
    """A model with its cache and buffers."""

    def run(self, batch: ForwardBatch[Ints], draws: Draws) -> Drawn:
        """One forward pass, and sampling."""

    def copy_block(self, source: int, target: int) -> None:
        """In the cache of every layer."""

    def close(self) -> None:
        """Free the weights, the cache and the threads."""


class Backend(Protocol[T]):
    """Loads one model: build it with `ops`, choose a cache size, then `start`."""

    @property
    def ops(self) -> Ops[T]: ...

    @property
    def arithmetic(self) -> str:
        """Names the kernels and number formats, for people and for fingerprints."""

    def block_bytes(self, specs: Sequence[AttentionSpec]) -> int:
        """The memory of one cache block, over all layers."""

    def start(self, model: Model[T], limits: StepLimits, num_blocks: int) -> Runner: ...
