"""How weights get from host arrays to a device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Uploader:
    """Plain copies, which wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        """A tensor of the same type and shape. The array may be a read-only map of a file."""
        dtype: torch.dtype = getattr(torch, array.dtype.name)
        tensor = torch.empty(array.size, dtype=dtype, device=self.device)
        self.write(tensor.view(torch.uint8), np.ravel(array).view(np.uint8))
        return tensor.view(array.shape)

    def write(self, target: Tensor, data: NDArray[np.uint8]) -> None:
        """Both are flat and hold bytes. The caller may change `data` as soon as this returns."""
        target.copy_(torch.from_numpy(np.require(data, requirements="W")))
