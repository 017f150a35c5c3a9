"""Processed images by their content, since a chat sends all of its images again in each turn."""

import threading
import weakref
from collections import OrderedDict
from typing import NamedTuple

from tokenmill.models.towers.images import ProcessedImage

_ENTRY_OVERHEAD = 1024


class CachedImage(NamedTuple):
    processed: ProcessedImage
    file_bytes: int
    pixels: int
    """Of the original, so that a request meets the same limits whatever is cached."""

    def size(self) -> int:
        return _ENTRY_OVERHEAD + len(self.processed.text) + data_bytes(self.processed)


def data_bytes(image: ProcessedImage) -> int:
    return sum(piece.data.nbytes for piece in image.pieces)


class _Counter:
    """Apart from the cache, which a finalizer that referred to it would keep alive."""

    def __init__(self) -> None:
        self.total = 0
        self._lock = threading.RLock()  # The garbage collector may call `add` at any point.

    def add(self, change: int) -> None:
        with self._lock:
            self.total += change


class ImageCache:
    """Past its capacity in bytes, the least recently used go. Safe to use from several threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._images: OrderedDict[bytes, CachedImage] = OrderedDict()
        self._lock = threading.Lock()
        self._live = _Counter()

    def watch(self, image: ProcessedImage) -> None:
        """Count a new image's data for as long as the cache or any request has it."""
        for piece in image.pieces:
            self._live.add(piece.data.nbytes)
            weakref.finalize(piece, self._live.add, -piece.data.nbytes)

    @property
    def uncached_bytes(self) -> int:
        """Of the images that only requests keep in memory."""
        return self._live.total - self._size

    def get(self, key: bytes) -> CachedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def add(self, key: bytes, image: CachedImage) -> None:
        with self._lock:
            if key in self._images or image.size() > self._capacity:
                return
            self._images[key] = image
            self._size += image.size()
            while self._size > self._capacity:
                self._size -= self._images.popitem(last=False)[1].size()
