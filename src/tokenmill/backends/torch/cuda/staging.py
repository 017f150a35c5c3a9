"""Moves a step's arrays to the device, and its results back, without waiting for either."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.batch import Ints
from tokenmill.backends.torch.cuda.gpu import Gpu

_ALIGNMENT = 4
"""In words. Triton would compile another kernel for a tensor that is not aligned to 16 bytes."""
_TURNS = 4
"""Two steps may be in flight, each with a copy for its forward pass and one for its sampling."""


class Staging:
    """Pinned buffers take turns, so that one is filled while the others may be in flight."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._turns = [(gpu.pinned(1 << 16), gpu.mark()) for _ in range(_TURNS)]

    def upload(self, arrays: Sequence[NDArray[np.generic]]) -> list[Tensor]:
        """In one copy. Each tensor is flat: float32 if its array is, and otherwise int32 words."""
        words = [array.ravel().view(np.int32) for array in arrays]
        sizes = [size for flat in words for size in (len(flat), -len(flat) % _ALIGNMENT)]
        total = sum(sizes)
        pinned, wait_for_last_copy = self._turns[0]
        wait_for_last_copy()
        if len(pinned) < total:
            pinned = self._gpu.pinned(2 * total)
        host, start = pinned.numpy(), 0
        for flat, gap in zip(words, sizes[1::2], strict=True):
            host[start : start + len(flat)] = flat
            start += len(flat) + gap
        uploaded = torch.empty(total, dtype=torch.int32, device=self._gpu.place)
        self._gpu.copy(uploaded, pinned[:total])
        self._turns = [*self._turns[1:], (pinned, self._gpu.mark())]
        return [
            tensor.view(torch.float32) if array.dtype == np.float32 else tensor
            for array, tensor in zip(arrays, uploaded.split_with_sizes(sizes)[::2], strict=True)
        ]

    def download(self, words: Tensor) -> Callable[[], Ints]:
        """Start a copy. The result waits for it."""
        pinned = self._gpu.pinned(words.numel()).view(words.shape)
        self._gpu.copy(pinned, words)
        wait_for_copy = self._gpu.mark()

        def read() -> Ints:
            wait_for_copy()
            array: Ints = pinned.numpy().copy()
            return array

        return read
