"""From a probed definition and its tensors to a checked model on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.backends.ops import CachePlace, CacheSpec, Model
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.transformers.check import SelfCheck
from tokenmill.backends.torch.transformers.definition import (
    Definition,
    blaming_transformers,
    updatable_tensors,
)
from tokenmill.backends.torch.transformers.probe import Outline
from tokenmill.backends.torch.transformers.program import TransformersProgram
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.views import in_memory


@dataclass(frozen=True)
class Loader:
    definition: Definition
    outline: Outline
    tensors: Mapping[str, StoredTensor]
    is_complete: bool
    """False for dummy weights, which leave the buffers to Transformers."""
    caches: Sequence[CacheSpec]
    places: Sequence[CachePlace]

    def __call__(self, ops: TorchOps) -> Model[Tensor]:
        network = self.definition.load(self.tensors, ops.dtype, is_complete=self.is_complete)
        torch.nn.Module.to(network, ops.device)
        with blaming_transformers("a trial step"), torch.inference_mode():
            check = SelfCheck(network, self.outline.vocab_size, ops.device)
            program = TransformersProgram(ops, network, self.outline, self.places)
            check.compare(program, ops, self.caches)
        for name, tensor in updatable_tensors(network).items():
            ops.weights.adopt(name, tensor)
        return Programs(self.caches, {TEXT: program})

    def convert(self) -> Mapping[str, StoredTensor]:
        """The tensors as the network holds them, renamed and merged."""
        network = self.definition.load(self.tensors, torch.float32, is_complete=self.is_complete)
        held = updatable_tensors(network).items()
        return {name: in_memory(name, tensor.numpy()) for name, tensor in held}
