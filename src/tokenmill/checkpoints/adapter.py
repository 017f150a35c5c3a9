"""The files of an adapter, as PEFT saves them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.locate import open_source
from tokenmill.checkpoints.safetensors import read_entries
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


def open_adapter(place: str, revision: str | None = None) -> AdapterFiles:
    """Opens a folder or a hub repository. Weights stay on disk. Raises `CheckpointError`."""
    source = open_source(place, revision, f"The adapter {place!r}")
    if _CONFIG not in source.files:
        raise CheckpointError(f"{place} is not a PEFT adapter: it has no {_CONFIG}.")
    if _WEIGHTS not in source.files:
        if _PICKLE in source.files:
            raise CheckpointError(
                f"{place} has its weights only as a pickle ({_PICKLE}), which can run code and is "
                "never loaded. If you trust it, load it with PEFT and call save_pretrained to get "
                "safetensors."
            )
        raise CheckpointError(f"{place} has no weights: {_WEIGHTS} is missing.")
    folder = source.fetch([_CONFIG, _WEIGHTS])
    config = read_object(folder / _CONFIG)
    # An adapter may be overwritten while a server reads it.
    entries = read_entries(folder / _WEIGHTS).values()
    tensors = {entry.name: replace(entry, may_map=False).stored() for entry in entries}
    return AdapterFiles(config, tensors, (folder / _CONFIG, folder / _WEIGHTS))
