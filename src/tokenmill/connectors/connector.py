"""Makes a connector of a `Store`. Public, for packages that add one."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.entry import HEADER_BYTES
from tokenmill.connectors.interface import Blocks, SchedulerConnector, WorkerConnector
from tokenmill.connectors.store import OPTION, Store, StoreSettings
from tokenmill.connectors.store_worker import StoreWorker
from tokenmill.errors import ConfigError


@dataclass(frozen=True)
class StoreConnector:
    config: KVTransferConfig
    settings: StoreSettings
    open_store: Callable[[int], Store]
    """Called in each worker with the size of an entry. It may raise `ConfigError`."""

    def scheduler_side(self) -> SchedulerConnector:
        return self

    @property
    def holds_replies(self) -> bool:
        return self.config.kv_role == "kv_producer"

    def should_load(self, num_tokens: int) -> bool:
        return self.config.kv_role != "kv_producer" and num_tokens >= self.settings.min_tokens

    def should_save(self, num_tokens: int) -> bool:
        return self.config.kv_role != "kv_consumer" and num_tokens >= self.settings.min_tokens

    def worker_side(self, blocks: Blocks, block_bytes: int, namespace: bytes) -> WorkerConnector:
        if self.settings.buffer_bytes < block_bytes:
            raise ConfigError(
                f"{OPTION}: buffer_bytes is {self.settings.buffer_bytes}, "
                f"but one block takes {block_bytes}"
            )
        store = self.open_store(HEADER_BYTES + block_bytes)
        return StoreWorker(store, self.settings, blocks, block_bytes, namespace)
