"""The arithmetic of every layer, in plain PyTorch. A device overrides what it does faster.

Public, for device plug-ins.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.batch import STATE_SOURCES, STATE_TARGETS, ForwardBatch
from tokenmill.backends.ops import Activation, AttentionSpec, Sight
from tokenmill.backends.torch.activations import ACTIVATIONS
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.attention import paged_attention, rotate
from tokenmill.backends.torch.cross_attention import cross_attention
from tokenmill.backends.torch.experts import Mixture, Router, mix, route
from tokenmill.backends.torch.latent_attention import HeadMatrices, attend_latents, multiply_heads
from tokenmill.backends.torch.recurrence import Recurrence, gated_norm, scan
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.backends.torch.weights.matrix import AnyMatrix, Matrix


class Norm(NamedTuple):
    """A `NormSpec` with its weights on the device, in float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class Matmul(NamedTuple):
    matrix: AnyMatrix
    bias: Tensor | None


class Attention(NamedTuple):
    spec: AttentionSpec
    group: int
    query_norm: Norm | None
    key_norm: Norm | None
    sinks: Tensor | None = None
    """[heads], float32."""
    sight: Sight | None = None
    bias: Tensor | None = None
    """Float32. See `Ops.attention_with_bias`."""

    @property
    def is_plain(self) -> bool:
        """Any other layer goes to `Kernels.extended_attention`."""
        return self.sinks is None and self.sight is None and self.bias is None

    def sight_in(self, batch: ForwardBatch[Tensor]) -> tuple[Tensor | None, Tensor | None, int]:
        """The fields of `sight`, with the batch's arrays for its inputs."""
        if (sight := self.sight) is None:
            return None, None, 0
        begins = None if sight.begins is None else batch.arrays[sight.begins.name]
        return begins, None if sight.ends is None else batch.arrays[sight.ends.name], sight.ahead


class Experts(NamedTuple):
    """An `ExpertsSpec` on the device. Each matrix is a stack."""

    router: Tensor
    """[experts, inputs], float32."""
    gate: AnyMatrix
    up: AnyMatrix
    down: AnyMatrix
    activation: Activation
    top_k: int
    renormalize: bool

    def as_mixture(self) -> Mixture:
        router = Router(self.router, self.top_k, self.renormalize)
        return Mixture(router, [self.gate, self.up, self.down], [None] * 3, self.activation)


class LatentAttention(NamedTuple):
    keys: HeadMatrices
    values: HeadMatrices
    norm: Norm
    group: int
    scale: float


class Kernels:
    """Methods are traced once for all counts of rows, so only `opaque` code may depend on one."""

    _scan = staticmethod(scan)
    _multiply_heads = staticmethod(multiply_heads)
    _cross_attend = staticmethod(cross_attention)
    _attend_latents = staticmethod(attend_latents)
    _invariant = False

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(dim=-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
        return (wide if norm.bias is None else wide + norm.bias).to(x.dtype)

    def sum_squares(self, x: Tensor) -> Tensor:
        """[rows, 1], in float32."""
        return x.float().square().sum(dim=-1, keepdim=True)

    def add(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        return residual + (x if scale == 1 else x * scale)

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float
    ) -> tuple[Tensor, Tensor]:
        total = self.add(x, residual, scale)
        return self.norm(total, norm), total

    def product(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return matrix.multiply(x, bias)

    def lookup_product(self, x: Tensor, matrix: LookupMatrix, bias: Tensor | None = None) -> Tensor:
        return self.product(x, Matrix(matrix.dense(x.dtype)), bias)

    def matmul(self, x: Tensor, matmul: Matmul) -> Tensor:
        """Leaves each kind of matrix to its own method."""
        matrix, bias = matmul
        if isinstance(matrix, Matrix):
            return self.product(x, matrix, bias)
        return self.lookup_product(x, matrix, bias)

    def gated_product(self, x: Tensor, matmul: Matmul, activation: Activation) -> Tensor:
        return self.gated(self.matmul(x, matmul), activation)

    def product_norm_gated(
        self,
        x: Tensor,
        residual: Tensor,
        first: Matmul,
        norm: Norm,
        scale: float,
        second: Matmul,
        activation: Activation,
    ) -> tuple[Tensor, Tensor]:
        """The middle of a block: the MLP's inner activations, and the residual sum."""
        normed, total = self.add_norm(self.matmul(x, first), residual, norm, scale)
        return self.gated_product(normed, second, activation), total

    def add_deltas(
        self, y: Tensor, x: Tensor, slots: Tensor, deltas: Sequence[tuple[int, Slots]]
    ) -> Tensor:
        """Add to `y`, which may be overwritten, each delta from its first column on."""
        for start, (down, up) in deltas:
            count, rank, outputs = up.shape
            owners = torch.arange(count * rank, device=x.device) // rank
            low = torch.where(owners == slots[:, None], functional.linear(x, down.flatten(0, 1)), 0)
            y = y + functional.pad(low @ up.flatten(0, 1), (start, y.shape[1] - start - outputs))
        return y

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        """`both` is the gates, then the values."""
        gates, values = both.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gates) * values

    def route(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """Each token's weights and the experts that they are for, both [tokens, top_k]."""
        return route(x, experts.as_mixture().router)

    @property
    def experts_take_lookups(self) -> bool:
        """Unless this is true, a device's own `experts` gets only stacks that are a `Matrix`."""
        return type(self).experts is Kernels.experts

    def experts(self, x: Tensor, experts: Experts) -> Tensor:
        return mix(x, *self.route(x, experts), experts.as_mixture())

    def mixture(self, x: Tensor, router_input: Tensor, mixture: Mixture) -> Tensor:
        return mix(x, *route(router_input, mixture.router), mixture)

    def recurrence(
        self, x: Tensor, batch: ForwardBatch[Tensor], slots: Tensor, layer: Recurrence
    ) -> Tensor:
        spec = layer.spec
        y = x.new_empty((x.shape[0], spec.num_heads * spec.value_dim), dtype=torch.float32)
        self._scan(
            y,
            slots,
            x,
            batch.span_offsets,
            batch.arrays[STATE_SOURCES.name],
            batch.arrays[STATE_TARGETS.name],
            layer.conv_weight,
            layer.conv_bias,
            layer.log_rate,
            layer.step_bias,
            layer.skip,
            layer.offset,
            spec.key_dim,
            [float(bound) for bound in spec.step_range],
            spec.rule == "delta",
        )
        return self.gated_norm(y, x, layer)

    def gated_norm(self, y: Tensor, x: Tensor, layer: Recurrence) -> Tensor:
        return gated_norm(y, x, layer)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        angles: Tensor,
        batch: ForwardBatch[Tensor],
        cache: Tensor,
        layer: LatentAttention,
    ) -> Tensor:
        def per_head(x: Tensor, matrices: HeadMatrices) -> Tensor:
            heads, outputs, _ = matrices.weights.shape
            out = x.new_empty((x.shape[0], heads * outputs))
            self._multiply_heads(out, x, batch.lora_slots, *matrices)
            return out

        mixed = per_head(queries, layer.keys)
        inputs = queries, latents, angles, layer.norm.weight, layer.norm.eps
        spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
        self._attend_latents(
            mixed, cache, *inputs, *spans, layer.group, layer.scale, self._invariant
        )
        return per_head(mixed, layer.values)

    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        batch: ForwardBatch[Tensor],
        cache: Tensor,
        layer: Attention,
    ) -> Tensor:
        spec = layer.spec
        sizes = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        heads = qkv.reshape(qkv.shape[0], sum(sizes), spec.head_dim)
        query, key, value = torch.split(heads, sizes, dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = self.norm(query, layer.query_norm), self.norm(key, layer.key_norm)
        if angles is not None:
            query, key = rotate(query, angles), rotate(key, angles)
        out = qkv.new_empty((qkv.shape[0], spec.num_heads * spec.head_dim))
        attend = self.attend if layer.is_plain else functools.partial(Kernels.attend, self)
        attend(out, query, key, value, batch, cache, layer)
        return out

    def cross_attention(
        self,
        queries: Tensor,
        batch: ForwardBatch[Tensor],
        cache: Tensor,
        group: int,
        scale: float,
        length: int,
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
        self._cross_attend(out, queries, cache, *spans, group, scale, length, self._invariant)
        return out

    extended_attention = attention
    """Apart from `attention` and `attend`, so that an override of those sees only plain layers."""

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
        spec = layer.spec
        paged_attention(
            out,
            query,
            key,
            value,
            cache,
            batch.positions,
            batch.span_offsets,
            batch.span_tables,
            batch.block_tables,
            layer.group,
            spec.scale,
            spec.window,
            spec.soft_cap,
            spec.causal,
            layer.sinks,
            *layer.sight_in(batch),
            layer.bias,
        )
