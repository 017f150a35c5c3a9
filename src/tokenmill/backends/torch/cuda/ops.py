"""`Ops` on Triton kernels and cuBLAS."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.group import Group
from tokenmill.backends.ops import (
    Activation,
    CachePlace,
    ExpertsSpec,
    MixtureSpec,
    Pooling,
    ShortConvSpec,
)
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.cuda.kernels.activation import gated
from tokenmill.backends.torch.cuda.kernels.adapters import add_delta
from tokenmill.backends.torch.cuda.kernels.attention.cross import cross_attention, write_cache
from tokenmill.backends.torch.cuda.kernels.attention.latent import attend_latents, multiply_heads
from tokenmill.backends.torch.cuda.kernels.attention.paged import attention
from tokenmill.backends.torch.cuda.kernels.experts import mix_experts
from tokenmill.backends.torch.cuda.kernels.matmul.epilogue import arrivals
from tokenmill.backends.torch.cuda.kernels.matmul.linear import (
    gated_product,
    product,
    product_norm_gated,
)
from tokenmill.backends.torch.cuda.kernels.norm import add_norm, sum_squares
from tokenmill.backends.torch.cuda.kernels.pooling import pool
from tokenmill.backends.torch.cuda.kernels.recurrence import gated_norm, scan
from tokenmill.backends.torch.cuda.kernels.short_conv import short_conv
from tokenmill.backends.torch.cuda.offload import HostExperts
from tokenmill.backends.torch.cuda.tuning import layer_cases, span_cases
from tokenmill.backends.torch.cuda.tuning.case import checked, rowwise
from tokenmill.backends.torch.cuda.tuning.tiles import specs_of
from tokenmill.backends.torch.experts import Mixture
from tokenmill.backends.torch.kernels import Attention, Experts, Kernels, Matmul, Norm
from tokenmill.backends.torch.layers import AddNormLayer, GatedLayer, LinearLayer
from tokenmill.backends.torch.ops import Linear, TorchOps
from tokenmill.backends.torch.recurrence import Recurrence
from tokenmill.backends.torch.weights import fp8
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.backends.torch.weights.matrix import AnyMatrix, Matrix, as_fields
from tokenmill.backends.torch.weights.uploads import Uploader
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError


class TritonKernels(Kernels):
    _scan = staticmethod(scan)
    _multiply_heads = staticmethod(multiply_heads)
    _cross_attend = staticmethod(cross_attention)
    _attend_latents = staticmethod(attend_latents)

    def __init__(self, invariant: bool) -> None:
        """If `invariant`, no row's bits depend on the other rows, or on where its span starts."""
        self._invariant = invariant

    @rowwise("x")
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        normed = x.new_empty(x.shape)
        add_norm(normed, None, x, None, norm.weight, norm.bias, 1.0, norm.eps, norm.centered)
        return normed

    @rowwise("x")
    def sum_squares(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], 1), dtype=torch.float32)
        sum_squares(out, x)
        return out

    @rowwise("x", "residual")
    def add(self, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        total = x.new_empty(x.shape)
        add_norm(None, total, x, residual, None, None, float(scale), 0.0, False)
        return total

    @rowwise("x", "residual")
    def add_norm(
        self, x: Tensor, residual: Tensor, norm: Norm, scale: float
    ) -> tuple[Tensor, Tensor]:
        normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
        weight, bias, eps, centered = norm
        add_norm(normed, total, x, residual, weight, bias, float(scale), eps, centered)
        return normed, total

    @rowwise("x")
    def product(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scales is None and not self._invariant:
            return functional.linear(x, matrix.values, bias)
        return self._multiply(x, matrix, bias)

    @rowwise("x")
    def lookup_product(self, x: Tensor, matrix: LookupMatrix, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, matrix, bias)

    def _multiply(self, x: Tensor, matrix: AnyMatrix, bias: Tensor | None) -> Tensor:
        out = x.new_empty((x.shape[0], matrix.values.shape[0]))
        product(out, x, *_flat(Matmul(matrix, bias)), self._invariant)
        return out

    @rowwise("x")
    def gated_product(self, x: Tensor, matmul: Matmul, activation: Activation) -> Tensor:
        out = x.new_empty((x.shape[0], matmul.matrix.values.shape[0] // 2))
        gated_product(out, x, *_flat(matmul), activation, self._invariant)
        return out

    @checked(layer_cases.product_norm_gated)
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
        """Only for RMSNorm without a bias, and not in float16, which has too small a range for
        what lies between the two matmuls."""
        out = x.new_empty((x.shape[0], second.matrix.values.shape[0] // 2))
        total = x.new_empty(residual.shape)
        matmuls = *_flat(first), float(scale), norm.weight, norm.eps, *_flat(second)
        product_norm_gated(out, total, x, residual, *matmuls, activation, self._invariant)
        return out, total

    @checked(layer_cases.add_deltas)
    def add_deltas(
        self, y: Tensor, x: Tensor, slots: Tensor, deltas: Sequence[tuple[int, Slots]]
    ) -> Tensor:
        for start, (down, up) in deltas:
            add_delta(y, x, slots, down, up, start)
        return y

    @rowwise("both")
    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        out = both.new_empty((both.shape[0], both.shape[1] // 2))
        gated(out, both, activation)
        return out

    @property
    def experts_take_lookups(self) -> bool:
        return True

    def experts(self, x: Tensor, experts: Experts) -> Tensor:
        return self.mixture(x, x, experts.as_mixture())

    @checked(layer_cases.mixture)
    def mixture(self, x: Tensor, router_input: Tensor, mixture: Mixture) -> Tensor:
        router = mixture.router
        logits = self.product(router_input.float(), Matrix(router.weight), router.bias)
        return mix_experts(x, logits, mixture, self._invariant)

    def gated_norm(self, y: Tensor, x: Tensor, layer: Recurrence) -> Tensor:
        spec, out = layer.spec, x.new_empty(y.shape)
        eps, gates_first = float(spec.norm.eps) if spec.norm else 0.0, spec.rule == "mamba"
        weight = layer.norm_weight
        gated_norm(out, y, x, weight, spec.num_channels, spec.norm_group, eps, gates_first)
        return out

    @checked(span_cases.attention)
    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        batch: ForwardBatch[Tensor],
        cache: Tensor,
        layer: Attention,
    ) -> Tensor:
        spec, query_norm, key_norm = layer.spec, layer.query_norm, layer.key_norm
        out = qkv.new_empty((qkv.shape[0], spec.num_heads * spec.head_dim))
        attention(
            out,
            cache,
            qkv,
            angles,
            None if query_norm is None else query_norm.weight,
            None if key_norm is None else key_norm.weight,
            [0.0 if norm is None else norm.eps for norm in (query_norm, key_norm)],
            layer.sinks,
            batch.positions,
            batch.span_offsets,
            batch.span_tables,
            batch.block_tables,
            layer.group,
            float(spec.scale),
            spec.window,
            None if spec.soft_cap is None else float(spec.soft_cap),
            spec.causal,
            self._invariant,
            *layer.sight_in(batch),
            layer.bias,
        )
        return out

    extended_attention = attention
    latent_attention = checked(span_cases.latent_attention)(Kernels.latent_attention)
    cross_attention = checked(span_cases.cross_attention)(Kernels.cross_attention)
    recurrence = checked(span_cases.recurrence)(Kernels.recurrence)


def _flat(matmul: Matmul) -> tuple[Tensor, list[Tensor | None], Tensor | None]:
    return matmul.matrix.values, as_fields(matmul.matrix), matmul.bias


class CudaOps(TorchOps):
    _repacks = True
    _short_conv = staticmethod(checked(span_cases.short_conv)(short_conv))
    _write_cache = staticmethod(checked(span_cases.write_cache)(write_cache))
    _pool = staticmethod(checked(layer_cases.pool)(pool))

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        config: BackendConfig,
        group: Group,
        host: HostExperts | None = None,
        uploader: Uploader | None = None,
    ) -> None:
        super().__init__(
            dtype,
            device,
            quantization=config.quantization,
            adapters=config.adapters,
            group=group,
            kernels=TritonKernels(config.deterministic),
            uploader=uploader,
            multiplies_fp8=specs_of(device).capability >= fp8.LEAST_CAPABILITY,
        )
        self._host, self._offloaded = host, config.offloaded_routers
        self._has_int8_cache = config.kv_cache_dtype == "int8"
        # NCCL sums in an order that depends on a number's place in the message. Two terms have
        # only one sum.
        self._ordered_ranks = group.size if config.deterministic and group.size > 2 else 0
        arrivals(device)

    def fuse_into_mlp(
        self,
        project: Linear,
        add_norm: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        up: Linear,
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
        first = project.plain if isinstance(project, LinearLayer) else None
        if not (first and isinstance(add_norm, AddNormLayer) and isinstance(up, GatedLayer)):
            return None
        kernels, norm = self._kernels, add_norm.norm
        if norm.centered or norm.bias is not None:
            return None
        if self._num_ranks > 1 or self.dtype == torch.float16:
            return None
        rest = first, norm, add_norm.scale, up.matmul, up.activation
        return lambda x, residual: kernels.product_norm_gated(x, residual, *rest)

    def experts(self, spec: ExpertsSpec) -> Callable[[Tensor], Tensor]:
        if spec.router.name not in self._offloaded:
            return super().experts(spec)
        layer = self.mixture(spec.as_mixture())
        return lambda x: layer(x, x)

    def mixture(self, spec: MixtureSpec) -> Callable[[Tensor, Tensor], Tensor]:
        if self._host and spec.router.weight.name in self._offloaded:
            return self._host.add(spec)
        return super().mixture(spec)

    def short_conv(
        self, spec: ShortConvSpec, places: Sequence[CachePlace]
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        if self._has_int8_cache:
            raise ConfigError(
                "this model's convolutions keep floats in the KV cache, which therefore cannot "
                "have 8 bits; remove kv_cache_dtype"
            )
        return super().short_conv(spec, places)

    def pool(self, x: Tensor, pooling: Pooling, batch: ForwardBatch[Tensor]) -> Tensor:
        if pooling in ("mean", "max"):
            return self._pool(x, batch.logit_rows, batch.positions, pooling == "mean")
        return super().pool(x, pooling, batch)

    def all_reduce(self, x: Tensor) -> Tensor:
        if not (ranks := self._ordered_ranks):
            return super().all_reduce(x)
        collectives = torch.ops._c10d_functional
        gathered = collectives.all_gather_into_tensor(x, ranks, self._group_name)
        terms: Tensor = collectives.wait_tensor(gathered).view(ranks, *x.shape)
        total = terms[0].float()
        for rank in range(1, ranks):
            total = total + terms[rank]
        return total.to(x.dtype)
