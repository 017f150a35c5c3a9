"""An LRU cache of adapters, which reads one again when its files change."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoints.adapter import open_adapter
from tokenmill.config.checkpoint import HubAccess
from tokenmill.config.sections import AdapterLimits, ModelConfig
from tokenmill.errors import CheckpointError, InvalidRequestError
from tokenmill.lora.copies import TokenTables
from tokenmill.lora.reader import read_adapter
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.adapter import Adapter

_CACHED_PER_SLOT = 4
_CLOCK_TICK_NS = 20_000_000
"""File times advance in ticks. Two writes within one could leave the same stamp."""


class _FileStamp(NamedTuple):
    device: int
    inode: int
    size: int
    changed_ns: int


class _Cached(NamedTuple):
    paths: tuple[Path, ...]
    stamp: tuple[_FileStamp, ...] | None
    adapter: Adapter


class AdapterStore:
    """Safe to use from several threads. `get` may read or download, so keep it off event loops."""

    def __init__(
        self,
        model: ModelConfig,
        limits: AdapterLimits,
        tables: TokenTables,
        hub: HubAccess | None = None,
    ) -> None:
        self._hub = hub
        self._tables = tables
        self._model = model
        self._limits = limits
        self._lock = threading.Lock()
        self._lru: OrderedDict[Path, _Cached] = OrderedDict()
        # One lock per path: concurrent requests read an adapter once, and block no other adapter.
        self._path_locks: weakref.WeakValueDictionary[str, threading.Semaphore]
        self._path_locks = weakref.WeakValueDictionary()
        # By digest, so that waiting requests share one copy of an adapter, even after eviction.
        self._in_use: weakref.WeakValueDictionary[bytes, Adapter] = weakref.WeakValueDictionary()

    def get(self, request: object) -> Adapter | None:
        """What a `lora_request` argument stands for. Raises `InvalidRequestError`."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            kind = type(request).__name__
            raise InvalidRequestError(
                f"lora_request must be a LoRARequest, got a {kind}", "lora_request"
            )
        if not self._limits.num_slots:
            raise InvalidRequestError(
                "adapters need enable_lora=True (--enable-lora)", "lora_request"
            )
        with self._lock:
            path_lock = self._path_locks.setdefault(request.lora_path, threading.Semaphore())
        try:
            with path_lock:
                return self._current(request.lora_path, reload=request.load_inplace)
        except CheckpointError as error:
            raise InvalidRequestError(
                f"the adapter {request.lora_name!r} cannot be used. {error}", "lora_request"
            ) from error

    def _current(self, place: str, *, reload: bool) -> Adapter:
        key = Path(place).absolute()  # The working directory may change.
        cached = None if reload else self._lru.get(key)
        # Files that are gone have no stamp, and what was read of them stays in use.
        if cached is None or _stamp(cached.paths) not in (cached.stamp, None):
            cached = self._read(place)
        with self._lock:
            self._lru[key] = cached
            self._lru.move_to_end(key)
            if len(self._lru) > _CACHED_PER_SLOT * self._limits.num_slots:
                self._lru.popitem(last=False)
        return cached.adapter

    def _read(self, place: str) -> _Cached:
        settled = time.time_ns() - _CLOCK_TICK_NS
        files = open_adapter(place, hub=self._hub)
        adapter = read_adapter(files, self._model, self._limits.max_rank, self._tables)
        stamp = _stamp(files.paths)
        if stamp is not None and any(file.changed_ns > settled for file in stamp):
            stamp = None  # A write in the same tick may have been missed, so read again next time.
        with self._lock:
            return _Cached(files.paths, stamp, self._in_use.setdefault(adapter.digest, adapter))


def _stamp(paths: Iterable[Path]) -> tuple[_FileStamp, ...] | None:
    try:
        stats = [path.stat() for path in paths]
    except OSError:
        return None
    return tuple(_FileStamp(s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in stats)
