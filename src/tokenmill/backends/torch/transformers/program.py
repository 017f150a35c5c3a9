"""A Transformers network as the text program of a PyTorch backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from tokenmill.backends.batch import Axis, ForwardBatch, Input
from tokenmill.backends.ops import CachePlace, Model, T
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.transformers import interface
from tokenmill.backends.torch.transformers.probe import Outline
from tokenmill.backends.torch.weights.matrix import Matrix
from tokenmill.checkpoints.checkpoint import StoredTensor


@runtime_checkable
class OnPyTorch(Protocol[T]):
    """`Ops` whose tensors are PyTorch's."""

    def build_in_pytorch(self, build: Callable[[TorchOps], Model[Tensor]]) -> Model[T]: ...


class TransformersProgram:
    """It cannot be compiled or captured, since a definition may read from the device."""

    inputs: Sequence[Input] = ()
    outputs: Mapping[str, Axis] = {"logits": "logit_row"}

    def __init__(
        self,
        ops: TorchOps,
        network: PreTrainedModel,
        outline: Outline,
        places: Sequence[CachePlace],
    ) -> None:
        network.set_attn_implementation(interface.ATTENTION)
        self._network, self._vocab_size, self._dtype = network, outline.vocab_size, ops.dtype
        self._layers = [
            (
                ops.attention(spec, place)
                if sinks is None
                else ops.attention_with_sinks(spec, place, _as_stored(network, sinks)),
                spec.head_dim,
            )
            for spec, place, sinks in zip(outline.attention, places, outline.sinks, strict=True)
        ]
        # The backend estimates the memory of a step from these two.
        table = max(network.get_input_embeddings().parameters(), key=Tensor.numel)
        ops.weights.token_tables["embedding"] = Matrix(table)
        sides = (side for shape in outline.parameters.values() for side in shape)
        ops.weights.widest = max(
            side for side in sides if side < outline.vocab_size or side < 2**15
        )

    def forward(self, batch: ForwardBatch[Tensor]) -> Mapping[str, Tensor]:
        layers = iter(self._layers)

        def attend(call: interface.Call) -> Tensor:
            layer, width = next(layers)
            # Zeros make keys and values equally wide, and change no score.
            parts = [
                x if x.shape[3] == width else functional.pad(x, (0, width - x.shape[3]))
                for x in (call.query, call.key, call.value)
            ]
            qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).flatten(1)
            heads = layer(qkv.to(self._dtype), None, batch).view(1, len(qkv), -1, width)
            return heads[..., : call.value.shape[3]].to(call.value.dtype).contiguous()

        rows = batch.logit_rows
        logits = interface.forward(self._network, attend, batch.token_ids, batch.positions, rows)
        if next(layers, None) is not None:
            raise RuntimeError("the model skipped an attention layer, whose cache now has a gap")
        return {"logits": logits[:, : self._vocab_size].contiguous()}


def _as_stored(network: PreTrainedModel, name: str) -> StoredTensor:
    """The checkpoint may have it under another name."""
    values = network.get_parameter(name).float().cpu().numpy()
    return StoredTensor(name, values.shape, values.nbytes, lambda: values)
