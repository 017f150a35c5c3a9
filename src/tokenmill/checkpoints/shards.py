"""Finds and reads a folder's weight files: one or several, as safetensors or as pickles."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.checkpoints.pickles import need_torch, read_pickle
from tokenmill.checkpoints.safetensors import Entry, read_entries
from tokenmill.checkpoints.source import Source, is_inside, read_optional
from tokenmill.errors import CheckpointError

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_INDEX = "{}.index.json"
_AUTOGPTQ = "gptq_model-"
_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".onnx")


@dataclass(frozen=True)
class Shards:
    files: Mapping[str, list[str]]
    """Each with the tensors that the index promises in it."""
    index: str
    """The name that the index has, or would have."""

    def read(self, folder: Path) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for file, promised in self.files.items():
            found = read_weights(folder / file)
            if missing := [tensor for tensor in promised if tensor not in found]:
                raise CheckpointError(
                    f"{folder / file} lacks {missing[0]}, which {self.index} puts there."
                )
            # Where shards overlap, the index says which copy counts.
            entries = found | entries | {tensor: found[tensor] for tensor in promised}
        return entries


def choose_file(source: Source, safetensors: str, pickle: str) -> str | None:
    """The first of two files that the source has."""
    if safetensors in source.files:
        return safetensors
    if pickle not in source.files:
        return None
    need_torch(source.name, pickle)
    return pickle


def read_weights(path: Path, may_map: bool = True) -> dict[str, Entry]:
    """A file that may be rewritten while it is in use must not be mapped."""
    return read_pickle(path, may_map) if path.suffix == ".bin" else read_entries(path, may_map)


def find_shards(source: Source, takes_pickles: bool) -> Shards:
    """It downloads only the index. Pickles are the last resort."""
    top = sorted(file for file in source.files if "/" not in file)
    autogptq = [f for f in top if f.startswith(_AUTOGPTQ) and f.endswith(".safetensors")]
    for single in (_SAFETENSORS, *(autogptq if len(autogptq) == 1 else ()), _PICKLE):
        index = _INDEX.format(single)
        if single in top or index in top:
            files = {single: list[str]()} if single in top else _indexed_files(source, index)
            for pickle in [file for file in files if file.endswith(".bin")][:1]:
                if not takes_pickles:
                    raise CheckpointError(
                        f"load_format is 'safetensors', but {source.name} keeps its weights in "
                        f"the pickle {pickle}. Remove the option to load it."
                    )
                need_torch(source.name, pickle)
            return Shards(files, index)
    if others := [f for f in top if f.endswith(_OTHER_FORMATS) and f != "training_args.bin"]:
        raise CheckpointError(
            f"{source.name} has {others[0]}, but neither {_SAFETENSORS} nor "
            f"{_INDEX.format(_SAFETENSORS)}, and no {_PICKLE} or its index."
        )
    raise CheckpointError(f"{source.name} has no weights: {_SAFETENSORS} is missing.")


def _indexed_files(source: Source, index: str) -> dict[str, list[str]]:
    weight_map = read_optional(source, index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} of {source.name} has no weight_map.")
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or not is_inside(shard):
            raise CheckpointError(f"{index} of {source.name} puts {tensor} in {shard!r}.")
        shards.setdefault(shard, []).append(tensor)
    if missing := sorted(shard for shard in shards if shard not in source.files):
        raise CheckpointError(
            f"{source.name} lacks {len(missing)} of the {len(shards)} shards in {index}, "
            f"starting with {missing[0]}. Fetch the model again."
        )
    return dict(sorted(shards.items()))
