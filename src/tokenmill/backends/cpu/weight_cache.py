"""Fills the weight table from the weight cache, or else from the checkpoint and then stores it."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_digest

from tokenmill.backends.cpu import _native, weight_file, weight_folder
from tokenmill.backends.cpu.memory import Arena, reserve
from tokenmill.backends.cpu.tuning import count_planes
from tokenmill.backends.cpu.weight_file import Entry, Stamp, UnusableEntryError
from tokenmill.backends.weights import WeightTable
from tokenmill.config.sections import BackendConfig, WeightCacheConfig, WeightCachePlace
from tokenmill.errors import CheckpointError
from tokenmill.files import IMPORTED_AT_NS
from tokenmill.version import __version__

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[2]
_PACKING_CODE = ("backends/cpu", "checkpoints", "models")
"""The folders whose code stands between a checkpoint's bytes and the kernels."""

_opened_ahead: ContextVar[tuple[Path, Entry] | None] = ContextVar("opened_ahead", default=None)


class _UnknownCodeError(Exception):
    """The files on disk do not tell which code this process runs, so no entry can match it."""


@contextmanager
def verifying_ahead(
    place: WeightCachePlace, config: BackendConfig, instruction_set: str
) -> Iterator[None]:
    """Hashes an entry on the idle cores, for a `WeightCache` that is made within the block."""
    path = _entry_path(place, config, instruction_set)
    with ExitStack() as stack:
        with suppress(OSError, UnusableEntryError):  # `WeightCache` will meet it too, and log it.
            entry = stack.enter_context(closing(Entry(path)))
            entry.start_hashing(max(1, config.num_threads - 1))
            stack.callback(_opened_ahead.reset, _opened_ahead.set((path, entry)))
        yield


class WeightCache:
    """The entry of one weight table, whose memory is reserved and not yet filled."""

    def __init__(
        self,
        cache: WeightCacheConfig,
        config: BackendConfig,
        instruction_set: str,
        table: WeightTable[NDArray[np.generic]],
        arena: Arena,
    ) -> None:
        self._cache, self._table, self._arena = cache, table, arena
        self._num_threads = config.num_threads
        self._path = _entry_path(cache.place, config, instruction_set)
        self._folder = self._path.parent
        self._vectors = [m for weight in table for m in weight.memory if not arena.holds(m)]
        """Norms, biases and input scales. They are scattered, so they are stored joined."""
        self._joined = reserve(sum(vector.nbytes for vector in self._vectors))
        self._parts = [self._joined, *arena.segments]
        self._refused: tuple[int, int] | None = None
        """The `_version` of the file that was found unusable."""

    def fill(self) -> int:
        """Returns the bytes that are mapped from the entry, and so lie in the page cache."""
        try:
            stamp = self._stamp()
        except _UnknownCodeError as error:
            logger.warning("The weight cache is not used, as %s", error)
            self._table.fill()
            return 0
        try:
            return self._load(stamp)
        except (FileNotFoundError, NotADirectoryError):
            logger.info("Packing the weights, as %s does not exist yet", self._path)
        except (OSError, UnusableEntryError) as error:
            logger.warning("Rebuilding %s: %s", self._path, _reason(error))
        self._table.fill()
        try:
            self._store(stamp)
        except (OSError, UnusableEntryError) as error:
            logger.warning("Cannot keep the packed weights in %s: %s", self._folder, _reason(error))
        return 0

    def _stamp(self) -> Stamp:
        code = self._code_digest()
        table = [(w.role, w.encoding, [(s.name, s.shape) for s in w.sources]) for w in self._table]
        return Stamp(_digest(self._path.name, table), self._checkpoint_digest(), code)

    def _load(self, stamp: Stamp) -> int:
        may_map = not self._arena.nodes  # A file's pages stay on the node that read them first.
        with closing(self._open()) as entry:
            self._refused = _version(entry)
            is_mapped = entry.load(stamp, self._parts, self._num_threads, may_map)
        weight_folder.mark_used(self._path)
        for vector, stored in self._vectors_and_copies():
            vector[...] = stored
        logger.info("%s the packed weights from %s", "Mapped" if is_mapped else "Read", self._path)
        return self._arena.used if is_mapped else 0

    def _open(self) -> Entry:
        ahead = _opened_ahead.get()
        _opened_ahead.set(None)
        return ahead[1] if ahead and ahead[0] == self._path else Entry(self._path)

    def _store(self, stamp: Stamp) -> None:
        if weight_folder.is_being_written(self._path) or self._has_arrived(stamp):
            logger.info("Another process has packed the same weights for %s", self._path)
            return
        for vector, stored in self._vectors_and_copies():
            stored[...] = vector
        size = weight_file.entry_bytes(self._parts)
        with weight_folder.new_entry(self._path, size) as file:
            if self._checkpoint_digest() != stamp.checkpoint:
                raise CheckpointError(
                    f"{self._cache.place.model} changed while the model was loading."
                )
            weight_file.write_entry(file, stamp, self._parts, self._num_threads)
        logger.info("Kept the packed weights in %s (%s MiB)", self._path, f"{size >> 20:,}")

    def _has_arrived(self, stamp: Stamp) -> bool:
        """Whether another process has stored this entry since `_load`."""
        try:
            with closing(Entry(self._path)) as entry:
                entry.check_header(stamp, self._parts)
                return _version(entry) != self._refused
        except (OSError, UnusableEntryError):
            return False

    def _vectors_and_copies(self) -> Iterator[tuple[NDArray[np.generic], NDArray[np.generic]]]:
        rest = self._joined
        for vector in self._vectors:
            copy, rest = rest[: vector.nbytes], rest[vector.nbytes :]
            yield vector, copy.view(vector.dtype).reshape(vector.shape)

    def _checkpoint_digest(self) -> bytes:
        return _digest(self._cache.digest(self._folder / weight_folder.DIGESTS))

    def _code_digest(self) -> bytes:
        """So no change to a layout, a quantizer or a reader needs a version number."""
        sources = [path for part in _PACKING_CODE for path in (_PACKAGE / part).rglob("*.py")]
        digest = xxh3_128(_digest(__version__, np.__version__))
        for path in (Path(_native.__file__), *sorted(sources), *self._cache.family_files):
            try:
                digest.update(path.read_bytes())
                changed_at = path.stat().st_ctime_ns
            except OSError as error:
                raise _UnknownCodeError(f"{path} cannot be read: {_reason(error)}") from None
            if IMPORTED_AT_NS <= changed_at <= time.time_ns():
                raise _UnknownCodeError(f"{path} has changed since this process started")
        return digest.digest()


def _digest(*facts: object) -> bytes:
    return xxh3_128_digest(ascii(facts).encode())


def _entry_path(place: WeightCachePlace, config: BackendConfig, instruction_set: str) -> Path:
    """It follows from the options and the CPU, so an entry replaces one that it makes obsolete."""
    cpu = instruction_set, count_planes()
    key = _digest(place.model, place.variant, config.dtype, config.quantization, *cpu)
    return weight_folder.entry_path(Path(place.folder), place.model, key)


def _version(entry: Entry) -> tuple[int, int]:
    facts = os.fstat(entry.file)
    return facts.st_ino, facts.st_ctime_ns


def _reason(error: Exception) -> object:
    return error.strerror or error if isinstance(error, OSError) else error
