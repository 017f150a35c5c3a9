"""The ranks that share one stage of a model."""

from typing import Protocol

from tokenmill.backends.batch import Floats


class Group(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def name(self) -> str:
        """That of its `torch.distributed` process group, for collectives on device tensors."""

    def all_reduce(self, values: Floats) -> None:
        """Sum a contiguous host array in place. Every rank gets the same bits."""


class Alone:
    size = 1
    name = ""

    def all_reduce(self, values: Floats) -> None:
        pass
