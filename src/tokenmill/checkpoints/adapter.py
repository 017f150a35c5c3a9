"""The files of an adapter, as PEFT saves them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.locate import open_source
from tokenmill.checkpoints.shards import choose_file, read_weights
from tokenmill.config.checkpoint import HubAccess
from tokenmill.config.json import JsonObject, read_object
from tokenmill.errors import CheckpointError

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"


@dataclass(frozen=True)
class AdapterFiles:
    config: JsonObject
    tensors: Mapping[str, StoredTensor]
    paths: tuple[Path, ...]
    """The two files, for noticing that they were rewritten."""


def open_adapter(
    place: str, revision: str | None = None, hub: HubAccess | None = None
) -> AdapterFiles:
    """Opens a folder or a hub repository. Weights stay on disk. Raises `CheckpointError`."""
    source = open_source(place, revision, hub or HubAccess(), f"The adapter {place!r}")
    if _CONFIG not in source.files:
        raise CheckpointError(f"{place} is not a PEFT adapter: it has no {_CONFIG}.")
    weights = choose_file(source, _WEIGHTS, _PICKLE)
    if weights is None:
        raise CheckpointError(f"{place} has no weights: {_WEIGHTS} is missing.")
    folder = source.fetch([_CONFIG, weights])
    config = read_object(folder / _CONFIG)
    # An adapter may be overwritten while a server reads it.
    entries = read_weights(folder / weights, may_map=False)
    tensors = {name: entry.stored() for name, entry in entries.items()}
    return AdapterFiles(config, tensors, (folder / _CONFIG, folder / weights))
