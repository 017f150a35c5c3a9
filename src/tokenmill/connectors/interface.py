"""The two sides of a KV connector. Public, for packages that add one.

The scheduler loads blocks into its prefix cache while their request waits, and then admits the
request as usual. Whatever did not arrive is computed, so a connector never raises after its start.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.transfer import KVTransferConfig
from tokenmill.messages.transfer import KVConnectorOutput, Transfer

CLOSING_SECONDS = 30.0


class SchedulerConnector(Protocol):
    """Decides what is worth moving. It runs in the step loop, and does no I/O."""

    @property
    def holds_replies(self) -> bool:
        """Whether a request ends only once its blocks are saved, as a producer's must."""

    def should_load(self, num_tokens: int) -> bool:
        """Whether to look for this many tokens of a prompt that the local cache lacks."""

    def should_save(self, num_tokens: int) -> bool:
        """Whether to store the blocks computed for a prompt of this length."""


class Blocks(Protocol):
    """A worker's cache. Use it only within calls from the worker."""

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]: ...

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...


class WorkerConnector(Protocol):
    """Moves one worker's share of the blocks, beside the steps."""

    def start(self, transfers: Sequence[Transfer]) -> None:
        """Blocks to save may be reused once this returns. Those to load wait for the report."""

    def poll(self, timeout: float) -> KVConnectorOutput:
        """Write what has arrived to the cache, and report. Wait this long if nothing has ended."""

    def reset(self) -> None:
        """Write to no block and report nothing for the transfers started so far."""

    def close(self) -> None:
        """Give the saves under way at most `CLOSING_SECONDS` to end."""


class Connector(Protocol):
    """What an entry point in the group `tokenmill.connectors` makes from a `KVTransferConfig`.

    It is made once for each scheduler and each worker. A bad setting is a `ConfigError` then.
    """

    def scheduler_side(self) -> SchedulerConnector: ...

    def worker_side(self, blocks: Blocks, block_bytes: int, namespace: bytes) -> WorkerConnector:
        """`namespace` covers the weights, the numerics and this worker's shard. With a block's
        hash, it names everything that decides the block's bytes."""


class ConnectorFactory(Protocol):
    def __call__(self, config: KVTransferConfig, /) -> Connector: ...
