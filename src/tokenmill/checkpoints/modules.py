"""The modules that sentence-transformers saves beside a model."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.checkpoints.digest import Digest, lazy_digest
from tokenmill.checkpoints.shards import choose_file, read_weights
from tokenmill.checkpoints.source import Source, read_optional
from tokenmill.config.json import JsonObject, parse_json
from tokenmill.errors import CheckpointError
from tokenmill.files import read_text

_LIST = "modules.json"
_PACKAGE = "sentence_transformers."


@dataclass(frozen=True)
class Module:
    source: Source
    kind: str
    """A class of sentence-transformers, or the whole path of any other."""
    folder: str

    def weights_file(self) -> Path:
        usual = f"{self.folder}/model.safetensors"
        file = choose_file(self.source, usual, f"{self.folder}/pytorch_model.bin")
        if file is None:
            raise CheckpointError(f"{self.source.name} lacks {usual}.")
        return self.source.fetch([file]) / file

    def tensors(self) -> dict[str, StoredTensor]:
        """Their names begin with the folder and a slash."""
        entries = read_weights(self.weights_file()).values()
        tensors = [replace(entry, name=f"{self.folder}/{entry.name}").stored() for entry in entries]
        return {tensor.name: tensor for tensor in tensors}


def has_modules(checkpoint: Checkpoint) -> bool:
    return checkpoint.source is not None and _LIST in checkpoint.source.files


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """Those that follow the model itself, in order. Dropout does nothing and is left out."""
    source = checkpoint.source
    if source is None or not has_modules(checkpoint):
        return []
    path = source.fetch([_LIST]) / _LIST
    listed, modules = parse_json(read_text(path), str(path)), []
    for entry in listed if isinstance(listed, list) else [listed]:
        match entry:
            case {"type": str(kind), "path": str(folder)}:
                kind = kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind
                modules.append(Module(source, kind, folder.rstrip("/")))
            case _:
                raise CheckpointError(f"{path} must list objects with a type and a path.")
    if not modules or modules[0].kind != "Transformer":
        first = repr(modules[0].kind) if modules else "nothing"
        raise CheckpointError(f"{path} starts with {first}, but only 'Transformer' is supported.")
    return [module for module in modules[1:] if module.kind != "Dropout"]


def digest_with_modules(checkpoint: Checkpoint) -> Digest:
    """`Checkpoint.digest` leaves out the weights of Dense modules, which have their own files."""
    modules = [] if checkpoint.invent else read_modules(checkpoint)
    of_modules = lazy_digest([each.weights_file() for each in modules if each.kind == "Dense"], {})
    return lambda folder=None: checkpoint.digest(folder) + of_modules(folder)


def read_settings(checkpoint: Checkpoint, file: str) -> JsonObject:
    """Empty if there is no such file."""
    return read_optional(checkpoint.source, file) if checkpoint.source else {}
