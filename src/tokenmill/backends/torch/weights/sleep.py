"""Gives the weights' and the caches' memory back to a device, and takes it again."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.weights.uploads import Uploader
from tokenmill.config.choices import MemoryPart


class _Released(NamedTuple):
    tensor: Tensor
    nbytes: int
    refill: Callable[[], None] | None
    """Uploads its bytes again, from the host."""


class Sleeper:
    """Tensors stay the same objects, but get new addresses, so graphs must be captured again."""

    def __init__(self, *, moves_weights: bool) -> None:
        """Without `moves_weights`, those that are kept stay where they are."""
        self._moves_weights = moves_weights
        self._released: dict[MemoryPart, list[_Released]] = {}

    @property
    def is_awake(self) -> bool:
        return not self._released

    def release(self, ops: TorchOps, part: MemoryPart, keeps_weights: bool) -> None:
        if part == "kv_cache":
            self._release(part, [*ops.cache.pools, ops.states.slots], None)
            return
        table = ops.weights.table
        if not keeps_weights:
            table.forget()
        if self._moves_weights or not keeps_weights:
            matrices = (each for w in table if w.role != "exact" for each in w.memory)
            self._release(part, matrices, ops.weights.uploader if keeps_weights else None)

    def restore(self, part: MemoryPart) -> None:
        """It can be tried again after the device has run out of memory."""
        released = self._released.get(part, [])
        while released:
            tensor, nbytes, refill = released[-1]
            tensor.untyped_storage().resize_(nbytes)
            if refill is not None:
                refill()
            elif part == "weights":
                tensor.zero_()  # A warm-up may run before the new weights have come.
            released.pop()
        self._released.pop(part, None)

    def _release(
        self, part: MemoryPart, tensors: Iterable[Tensor], uploader: Uploader | None
    ) -> None:
        """With an `uploader` to bring them back, their contents are kept on the host."""
        released = self._released.setdefault(part, [])
        if uploader is None:
            released[:] = [each._replace(refill=None) for each in released]
        for tensor in tensors:
            if not tensor.untyped_storage().nbytes():
                continue
            if not tensor.untyped_storage().resizable():  # It is a NumPy array's memory.
                own = tensor.clone() if uploader else torch.empty_like(tensor)
                tensor.set_(own.untyped_storage(), 0, own.shape, own.stride())
            storage, refill = tensor.untyped_storage(), None
            if uploader:
                memory = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                copy = memory.to("cpu", copy=True).numpy()
                refill = functools.partial(uploader.write, memory, copy)
            released.append(_Released(tensor, storage.nbytes(), refill))
            storage.resize_(0)
