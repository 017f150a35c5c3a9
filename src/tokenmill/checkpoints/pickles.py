"""Weights that `torch.save` wrote, read by PyTorch's restricted unpickler, which runs no code."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.safetensors import DTYPES, Entry
from tokenmill.errors import CheckpointError
from tokenmill.files import open_file

if TYPE_CHECKING:
    from torch import Tensor

_CODES = {f"torch.{dtype.name}": code for code, dtype in DTYPES.items()}
_OLDEST_TORCH = "2.11"
"""That of the `torch` extra. In some older versions, a crafted file can escape `weights_only`."""
_INSTALL = "pip install 'tokenmill[torch]'"


@dataclass(frozen=True)
class _LoadedEntry(Entry):
    """Its offset counts from the start of `data`."""

    data: NDArray[np.uint8] = field(kw_only=True, compare=False, repr=False)

    def read(self) -> NDArray[np.generic]:
        values = self.data[self.offset : self.offset + self.nbytes].view(DTYPES[self.dtype])
        return np.require(values.reshape(self.shape), requirements="A")


def need_torch(model: str, file: str) -> None:
    """Call it before the download, which would be in vain without PyTorch."""
    if find_spec("torch") is None:
        raise CheckpointError(
            f"{model} has its weights only as a pickle ({file}), and reading one safely needs "
            f"PyTorch: {_INSTALL}."
        )


def read_pickle(path: Path, may_map: bool = True) -> dict[str, Entry]:
    """The entries keep the file mapped or, if it cannot be, its tensors in memory."""
    import torch

    if torch.__version__ < _OLDEST_TORCH:
        raise CheckpointError(
            f"Reading {path} safely needs PyTorch {_OLDEST_TORCH} or later: {_INSTALL}."
        )
    with open_file(path):
        try:
            maps = may_map and _is_plain_zip(path)
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=maps)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{path} is damaged, or holds more than tensors. Other objects can run code, so "
                "they are never loaded. If you trust the file, save it again as safetensors."
            ) from error
        except Exception as error:  # A damaged file can make the unpickler raise anything.
            raise CheckpointError(
                f"{path} is truncated, or is not a PyTorch file. Delete it and fetch it again."
            ) from error
    items = state.items() if isinstance(state, Mapping) else ()
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise CheckpointError(f"{path} is not a state dict: it does not map names to tensors.")
    return {name: _entry(path, name, tensor) for name, tensor in tensors.items()}


def _is_plain_zip(path: Path) -> bool:
    """PyTorch before 1.6 wrote no zip archives, and it maps a compressed one as if it were not."""
    import zipfile

    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
        members = zipfile.ZipFile(file).infolist()
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _entry(path: Path, name: str, tensor: "Tensor") -> Entry:
    import torch

    code = _CODES.get(str(tensor.dtype))
    if code is None or tensor.layout != torch.strided or tensor.is_meta:
        raise CheckpointError(f"{path} stores {name} in a form that is not supported.")
    # With one element or none, a tensor counts as contiguous whatever its strides are.
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8).numpy()
    data.flags.writeable = False
    return _LoadedEntry(path, name, code, tuple(tensor.shape), 0, data.nbytes, data=data)
