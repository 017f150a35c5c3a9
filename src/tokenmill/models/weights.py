"""Looks tensors up by name and checks their shapes."""

from dataclasses import dataclass

from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.errors import CheckpointError


@dataclass(frozen=True)
class Weights:
    checkpoint: Checkpoint
    prefix: str = ""

    def under(self, module: str) -> "Weights":
        return Weights(self.checkpoint, f"{self.prefix}{module}.")

    def __contains__(self, module: str) -> bool:
        return f"{self.prefix}{module}.weight" in self.checkpoint.tensors

    def __call__(self, module: str, *shape: int) -> StoredTensor:
        """The weight of a module, which must not have a bias."""
        source, tensors = self.checkpoint.name, self.checkpoint.tensors
        name, bias = f"{self.prefix}{module}.weight", f"{self.prefix}{module}.bias"
        if name not in tensors:
            raise CheckpointError(f"{source}: the tensor {name!r} is missing")
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{source}: the tensor {name!r} has shape {tensors[name].shape}, "
                f"but the config implies {shape}"
            )
        if bias in tensors:
            raise CheckpointError(f"{source}: this architecture has no place for {bias!r}")
        return tensors[name]
