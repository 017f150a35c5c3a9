"""Between the two sides of a KV connector. Public, for packages that add one."""

from typing import Literal, NamedTuple, NewType

BlockId = NewType("BlockId", int)

BlockHash = NewType("BlockHash", bytes)
"""Identifies a full block's contents: its tokens and all before them, its KV cache group, the
adapter, the cache salt, and whether LongRoPE's long factors apply. It does not cover the model."""

TransferId = NewType("TransferId", int)


class Transfer(NamedTuple):
    """Every worker moves its own share of these blocks, and reports exactly once."""

    id: TransferId
    direction: Literal["load", "save"]
    blocks: tuple[BlockId, ...]
    hashes: tuple[BlockHash, ...]
    """One per block, earlier positions first. A load may give up at its first miss."""


class KVConnectorOutput(NamedTuple):
    """The transfers that have ended since the last report, once for each worker."""

    finished: tuple[TransferId, ...] = ()
    failed: tuple[tuple[TransferId, int], ...] = ()
    """Each failed transfer, with the number of its leading blocks that did arrive."""


def merge_outputs(*outputs: KVConnectorOutput | None) -> KVConnectorOutput | None:
    present = [output for output in outputs if output is not None]
    if not present:
        return None
    return KVConnectorOutput(
        tuple(id_ for output in present for id_ in output.finished),
        tuple(failure for output in present for failure in output.failed),
    )
