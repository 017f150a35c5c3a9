"""The worker's side of a connector: moves blocks between its cache and a `Store`."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.connectors.entry import Key, decode_entry, encode_entry, entry_key
from tokenmill.connectors.interface import CLOSING_SECONDS, Blocks
from tokenmill.connectors.store import Store, StoreSettings
from tokenmill.connectors.transfer_queue import Job, TransferQueue
from tokenmill.messages.transfer import BlockId, KVConnectorOutput, Transfer, TransferId

logger = logging.getLogger(__name__)

_WARNING_INTERVAL = 60.0


class StoreWorker:
    """Only the worker's own calls touch its cache. Checksums and I/O run on the queues' threads."""

    def __init__(
        self,
        store: Store,
        settings: StoreSettings,
        blocks: Blocks,
        block_bytes: int,
        namespace: bytes,
    ) -> None:
        self._store, self._blocks, self._block_bytes = store, blocks, block_bytes
        self._key = partial(entry_key, namespace)
        self._capacity = settings.buffer_bytes // block_bytes
        self._warned_at: dict[str, float] = {}
        self._changed = threading.Condition()
        # Its lock guards the queues and the following.
        self._pending: set[Job] = set()
        """Jobs that started after the last reset and have not ended. Only these are reported."""
        self._ended: list[Job] = []
        self._arrived: list[tuple[BlockId, memoryview]] = []
        self._num_loaded = 0
        """Blocks that have arrived and are not in the cache yet."""
        self._copies: dict[Job, NDArray[np.uint8]] = {}
        """The leading blocks of each save that has not ended."""
        self._loads = TransferQueue("loading", store, settings.timeout, self._changed, self._finish)
        self._saves = TransferQueue("saving", store, settings.timeout, self._changed, self._finish)

    def start(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            if transfer.direction == "load":
                self._submit(self._loads, Job(transfer, self._load))
            else:
                self._submit(self._saves, Job(transfer, self._save), self._copy(transfer))

    def poll(self, timeout: float) -> KVConnectorOutput:
        if not self._pending and not self._ended:
            time.sleep(timeout)
            return KVConnectorOutput()
        deadline = time.monotonic() + timeout
        while True:
            with self._changed:
                next_check = min(self._loads.check_timeout(), self._saves.check_timeout())
                pause = min(next_check, deadline - time.monotonic())
                self._changed.wait_for(lambda: self._arrived or self._ended, pause)
                arrived, self._arrived = self._arrived, []
                ended, self._ended = self._ended, []
            self._write(arrived)
            if ended or time.monotonic() >= deadline:
                return _report(ended)

    def reset(self) -> None:
        """Cancels the loads. Saves finish unreported, as they work on copies of their blocks."""
        with self._changed:
            self._pending.clear()
            self._loads.end_all()
            self._ended.clear()
            self._arrived.clear()
            self._num_loaded = 0

    def close(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        with self._changed:
            self.reset()
            self._loads.close()
            while self._saves.jobs and (left := deadline - time.monotonic()) > 0:
                pause = min(self._saves.check_timeout(), left)
                self._changed.wait_for(lambda: not self._saves.jobs, pause)
            self._saves.close()
        self._store.close()

    def _submit(
        self, queue: TransferQueue, job: Job, copy: NDArray[np.uint8] | None = None
    ) -> None:
        with self._changed:
            self._pending.add(job)
            if not queue.is_up or (queue is self._saves and copy is None):
                self._finish(job)
                return
            if copy is not None:
                self._copies[job] = copy
            queue.submit(job)

    def _finish(self, job: Job) -> None:
        self._copies.pop(job, None)
        if job in self._pending:
            self._ended.append(job)  # first, as `poll` looks at both without the lock
            self._pending.remove(job)

    def _copy(self, save: Transfer) -> NDArray[np.uint8] | None:
        """As many leading blocks as the buffer has room for. A slow store never stalls a step."""
        with self._changed:
            if not self._saves.is_up:
                return None
            room = self._capacity - sum(map(len, self._copies.values()))
        if room < len(save.blocks):
            self._warn("blocks were not saved, as buffer_bytes of them are already queued")
        blocks = save.blocks[:room]
        return np.ascontiguousarray(self._blocks.read_blocks(blocks)) if blocks else None

    def _write(self, arrived: list[tuple[BlockId, memoryview]]) -> None:
        count = len(arrived)
        while arrived:
            block, payload = arrived.pop()
            self._blocks.write_blocks((block,), np.frombuffer(payload, np.uint8)[None].copy())
        if count:
            with self._changed:
                self._num_loaded -= count
                self._changed.notify_all()

    def _load(self, job: Job) -> None:
        keys = [self._key(block_hash) for block_hash in job.transfer.hashes]
        for block, key, entry in zip(
            job.transfer.blocks, keys, self._store.get(keys), strict=False
        ):
            payload = decode_entry(key, entry, self._block_bytes)
            if payload is None:
                # The block is computed instead, and saving it replaces the entry.
                self._warn("an entry is damaged or foreign, and is ignored")
                return
            with self._changed:
                if not self._loads.advance(job, lambda: self._num_loaded < self._capacity):
                    return
                self._arrived.append((block, payload))
                self._num_loaded += 1
                job.num_moved += 1
                self._changed.notify_all()

    def _save(self, job: Job) -> None:
        copy = self._copies.get(job)
        if copy is None:
            return

        def entries() -> Iterator[tuple[Key, bytes]]:
            for block_hash, row in zip(job.transfer.hashes, copy, strict=False):
                with self._changed:
                    if not self._saves.advance(job):
                        return
                key = self._key(block_hash)
                yield key, encode_entry(key, row.data)

        self._store.put(entries())
        with self._changed:
            if not job.is_done:
                job.num_moved = len(copy)

    def _warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(message, -_WARNING_INTERVAL) >= _WARNING_INTERVAL:
            self._warned_at[message] = now
            logger.warning("KV connector: %s (%s)", message, self._store.name)


def _report(ended: Sequence[Job]) -> KVConnectorOutput:
    finished: list[TransferId] = []
    failed: list[tuple[TransferId, int]] = []
    for job in ended:
        if job.num_moved == len(job.transfer.blocks):
            finished.append(job.transfer.id)
        else:
            failed.append((job.transfer.id, job.num_moved))
    return KVConnectorOutput(tuple(finished), tuple(failed))
