"""The vendor's fused ops, within the limits that their documentation states."""

import torch
import torch_npu
from torch import Tensor

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Activation
from tokenmill.backends.torch.attention import contexts
from tokenmill.backends.torch.kernels import Attention, Kernels, Norm


class AscendKernels(Kernels):
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if not _is_fused(x, norm):
            return super().norm(x, norm)
        return torch_npu.npu_rms_norm(x.contiguous(), norm.weight.to(x.dtype), norm.eps)[0]

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float
    ) -> tuple[Tensor, Tensor]:
        if scale != 1 or not _is_fused(x, norm):
            return super().add_norm(x, residual, norm, scale)
        gain = norm.weight.to(x.dtype)
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, gain, norm.eps)
        return normed, total

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        if activation != "silu" or not len(both):
            return super().gated(both, activation)
        return torch_npu.npu_swiglu(both.contiguous(), dim=-1)

    def attend(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: ForwardBatch[Tensor],
        cache: Tensor,
        layer: Attention,
    ) -> None:
        """The op's own paging needs blocks of 128 tokens for prompts, so contexts are gathered."""
        spec = layer.spec
        fits = spec.head_dim in range(16, 513, 16) and spec.num_heads <= 64 * spec.num_kv_heads
        if not fits or spec.soft_cap is not None or query.dtype == torch.float32:
            super().attend(out, query, key, value, batch, cache, layer)
            return
        tables = batch.block_tables[layer.group][batch.span_tables]
        for span, keys, values, visible in contexts(
            cache, key, value, batch.positions, batch.span_offsets, tables, spec.window, spec.causal
        ):
            heads, _ = torch_npu.npu_fused_infer_attention_score(
                query[None, span].contiguous(),
                keys[None],
                values[None],
                atten_mask=~visible if len(visible) > 1 else None,  # a lone query sees all
                num_heads=spec.num_heads,
                num_key_value_heads=spec.num_kv_heads,
                scale=spec.scale,
                input_layout="BSND",
            )
            out[span] = heads[0].flatten(1)


def _is_fused(x: Tensor, norm: Norm) -> bool:
    return bool(len(x)) and not norm.centered and norm.bias is None
