"""`Ops` in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.batch import Floats, ForwardBatch
from tokenmill.backends.ops import AttentionSpec
from tokenmill.backends.torch.attention import paged_attention, rotate
from tokenmill.checkpoints.checkpoint import StoredTensor


class TorchOps:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._tables: dict[str, Tensor] = {}
        self._num_attention_layers = 0
        self.caches: list[Tensor] = []
        """One per attention layer, added once their size is known."""

    def embedding(self, table: StoredTensor) -> Callable[[Tensor], Tensor]:
        rows = self._table(table)
        return lambda token_ids: rows[token_ids]

    def rotary(self, frequencies: Floats, magnitude: float) -> Callable[[Tensor], Tensor]:
        per_position = torch.tensor(frequencies)

        def layer(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * per_position
            return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude

        return layer

    def norm(self, weight: StoredTensor, eps: float) -> Callable[[Tensor], Tensor]:
        gain = self._load(weight).float()
        return lambda x: functional.rms_norm(x.float(), [len(gain)], gain, eps).to(x.dtype)

    def add_norm(
        self, weight: StoredTensor, eps: float
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        norm = self.norm(weight, eps)

        def layer(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
            total = x + residual
            return norm(total), total

        return layer

    def linear(self, *parts: StoredTensor) -> Callable[[Tensor], Tensor]:
        weight = torch.cat([self._load(part) for part in parts])
        return lambda x: functional.linear(x, weight)

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Callable[[Tensor], Tensor]:
        both = self.linear(gate, up)

        def layer(x: Tensor) -> Tensor:
            gates, values = both(x).chunk(2, dim=-1)
            return functional.silu(gates) * values

        return layer

    def head(self, weight: StoredTensor) -> Callable[[Tensor], Tensor]:
        table = self._table(weight)
        return lambda x: functional.linear(x, table)

    def attention(
        self, spec: AttentionSpec
    ) -> Callable[[Tensor, Tensor, ForwardBatch[Tensor]], Tensor]:
        index, caches = self._num_attention_layers, self.caches
        self._num_attention_layers += 1
        sizes = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]

        def layer(qkv: Tensor, angles: Tensor, batch: ForwardBatch[Tensor]) -> Tensor:
            heads = qkv.reshape(qkv.shape[0], sum(sizes), spec.head_dim)
            query, key, value = torch.split(heads, sizes, dim=1)
            out = query.new_empty(query.shape)
            paged_attention(
                out,
                rotate(query, angles),
                rotate(key, angles),
                value,
                caches[index],
                batch.positions,
                batch.span_offsets,
                batch.span_tables,
                batch.block_tables,
                spec.scale,
            )
            return out.flatten(1)

        return layer

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def _load(self, tensor: StoredTensor) -> Tensor:
        return torch.from_numpy(tensor.read_float32()).to(self._dtype)

    def _table(self, tensor: StoredTensor) -> Tensor:
        if tensor.name not in self._tables:
            self._tables[tensor.name] = self._load(tensor)
        return self._tables[tensor.name]
