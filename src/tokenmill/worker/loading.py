"""Loads one worker's share of a model, and then gives it a cache."""

from dataclasses import dataclass

from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import Shard


@dataclass(frozen=True)
class WorkerJob:
    """Everything that a process needs to become a worker."""

    args: EngineArgs
    shard: Shard
    num_threads: int
    device_index: int = 0
    num_sharers: int = 1
    """The workers that take their caches from the same memory, this one included."""


@dataclass(frozen=True)
class WorkerReport:
    identity: str
    """Of the checkpoint that it found."""
    arithmetic: str
    overlaps: bool
    block_bytes: int
    max_blocks: int
    """The most that its memory, or `kv_cache_memory_bytes`, allows."""
