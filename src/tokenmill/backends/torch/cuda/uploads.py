"""Streams weights to a GPU through a few pinned buffers, which take turns."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.weights.uploads import Uploader

BUFFER_BYTES = 16 << 20
NUM_BUFFERS = 3
_ALIGNMENT = 256
_COPYING_THREADS = 4
"""One core copies memory more slowly than the bus takes it."""
_BYTES_PER_THREAD = 1 << 20


class PinnedUploader(Uploader):
    """The host fills one buffer while the others are in flight, and waits only to reuse one."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.place)
        self._gpu = gpu
        buffers = [gpu.pinned(BUFFER_BYTES // 4).view(torch.uint8) for _ in range(NUM_BUFFERS)]
        self._buffer, self._used = buffers.pop(), 0
        self._in_flight = deque((buffer, gpu.mark()) for buffer in buffers)
        self._threads = ThreadPoolExecutor(_COPYING_THREADS, "tokenmill-upload")

    def write(self, target: Tensor, data: NDArray[np.uint8]) -> None:
        size = len(self._buffer)
        for start in range(0, len(data), size):
            part = data[start : start + size]
            pinned = self._take(len(part))
            self._fill(pinned.numpy(), part)
            self._gpu.copy(target[start : start + size], pinned)

    def _take(self, count: int) -> Tensor:
        """Pinned bytes that no copy reads. Small arrays share a buffer."""
        if self._used + count > len(self._buffer):
            self._in_flight.append((self._buffer, self._gpu.mark()))
            self._buffer, wait_for_its_copies = self._in_flight.popleft()
            wait_for_its_copies()
            self._used = 0
        start = self._used
        self._used += count + -count % _ALIGNMENT
        return self._buffer[start : start + count]

    def _fill(self, pinned: NDArray[np.uint8], data: NDArray[np.uint8]) -> None:
        shares = min(_COPYING_THREADS, len(data) // _BYTES_PER_THREAD)
        if shares < 2:
            np.copyto(pinned, data)
        else:
            targets, sources = np.array_split(pinned, shares), np.array_split(data, shares)
            list(self._threads.map(np.copyto, targets, sources))
