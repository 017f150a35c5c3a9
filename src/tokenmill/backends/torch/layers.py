"""The layers that a device may fuse, as objects that show what they are made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.backends.ops import Activation
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.kernels import Kernels, Matmul, Norm


@dataclass(frozen=True)
class LinearLayer:
    kernels: Kernels
    matmuls: Sequence[Matmul]
    """Side by side."""
    deltas: Sequence[tuple[int, Slots]]

    @property
    def plain(self) -> Matmul | None:
        """The one matmul that is all of it, if there is one."""
        return self.matmuls[0] if len(self.matmuls) == 1 and not self.deltas else None

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        outputs = [self.kernels.matmul(x, matmul) for matmul in self.matmuls]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return self.kernels.add_deltas(y, x, slots, self.deltas) if self.deltas else y


@dataclass(frozen=True)
class GatedLayer:
    kernels: Kernels
    matmul: Matmul
    activation: Activation

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        return self.kernels.gated_product(x, self.matmul, self.activation)


@dataclass(frozen=True)
class AddNormLayer:
    kernels: Kernels
    norm: Norm
    scale: float

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.add_norm(x, residual, self.norm, self.scale)
