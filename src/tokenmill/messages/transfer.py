"""Between the two sides of a KV connector. Public, for packages that add one."""

from typing import Literal, NamedTuple, NewType

BlockId = NewType("BlockId", int)

BlockHash = NewType("BlockHash", bytes)
"""Names a full block's contents: its tokens and all before them, its group of layers, the adapter
and the cache salt. It says nothing of the model."""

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
    """Each with how many of its leading blocks did arrive."""


def merge_outputs(*outputs: KVConnectorOutput | None) -> KVConnectorOutput | None:
    present = [output for output in outputs if output is not None]
    if not present:
        return None
    return KVConnectorOutput(
        tuple(id_ for output in present for id_ in output.finished),
        tuple(failure for output in present for failure in output.failed),
    )
