"""`Ops` on PyTorch: it puts weights on a device, and leaves most arithmetic to `Kernels`."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenmill.backends.batch import USES_LONG_ROPE, ForwardBatch, Ints
from tokenmill.backends.group import Alone, Group
from tokenmill.backends.ops import (
    Activation,
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    Merging,
    MixtureSpec,
    Model,
    MultiAxisRotarySpec,
    NormSpec,
    Pooling,
    Projection,
    RecurrenceSpec,
    RotarySpec,
    ShortConvSpec,
    Sight,
)
from tokenmill.backends.torch.activations import ACTIVATIONS
from tokenmill.backends.torch.adapters import AdapterSlots, Slots
from tokenmill.backends.torch.attention import cap
from tokenmill.backends.torch.cache import PagedCache, States
from tokenmill.backends.torch.cross_attention import write_cache
from tokenmill.backends.torch.experts import load_mixture
from tokenmill.backends.torch.kernels import (
    Attention,
    Experts,
    Kernels,
    LatentAttention,
    Matmul,
    Norm,
)
from tokenmill.backends.torch.latent_attention import HeadMatrices
from tokenmill.backends.torch.layers import AddNormLayer, GatedLayer, LinearLayer
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.recurrence import Recurrence
from tokenmill.backends.torch.rows import gather_rows, place_rows, pool, rows_ending_at
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.backends.torch.weights.matrix import AnyMatrix
from tokenmill.backends.torch.weights.uploads import Uploader
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.choices import Quantization
from tokenmill.config.sections import BLOCK_SIZE, AdapterLimits
from tokenmill.messages.adapter import Adapter

Linear = Callable[[Tensor, Tensor], Tensor]


@opaque("short_conv", mutates=("out", "cache"), splits=True)
def short_conv(
    out: Tensor,
    gated: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    first: int,
    count: int,
) -> None:
    """Fills `count` columns of `out`, from `first` on. Rows after the last span are padding.

    A token's inputs take the room of its keys, and then that of its values.
    """
    channels, tokens, taps = slice(first, first + count), int(span_offsets[-1]), weight.shape[1]
    in_gates, out_gates, values = (x[:tokens, channels].float() for x in gated.chunk(3, dim=1))
    tables = span_tables.repeat_interleave(span_offsets.diff())[:, None]
    seen = positions[:tokens, None] + torch.arange(1 - taps, 1, device=out.device)
    at = seen.clamp(min=0)
    slots = block_tables[group][tables, at // BLOCK_SIZE].long() * BLOCK_SIZE + at % BLOCK_SIZE
    rows, own = cache.flatten(3).flatten(1, 2), torch.arange(count, device=out.device)
    halves, cells = own // rows.shape[2], own % rows.shape[2]
    rows[halves, slots[:, -1:], cells] = (in_gates * values).to(cache.dtype)
    inputs = torch.where(seen[..., None] >= 0, rows[halves, slots[..., None], cells].float(), 0)
    total = (inputs * weight[channels].T).sum(dim=1) + (0 if bias is None else bias[channels])
    out[:tokens, channels], out[tokens:, channels] = total * out_gates, 0


def _cos_and_sin(angles: Tensor, magnitude: float) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * magnitude


class TorchOps:
    activations: Sequence[str] = tuple(ACTIVATIONS)
    _short_conv = staticmethod(short_conv)
    _write_cache = staticmethod(write_cache)
    _repacks = False

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        *,
        quantization: Quantization | None = None,
        adapters: AdapterLimits | None = None,
        group: Group | None = None,
        kernels: Kernels | None = None,
        uploader: Uploader | None = None,
        multiplies_fp8: bool = False,
    ) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self.weights = Weights(
            dtype, self.device, quantization, uploader, self._repacks, multiplies_fp8
        )
        self.cache = PagedCache(self.device)
        self.states = States(self.device)
        self.num_groups = 1
        self.cross_length = 0
        """How many positions cross-attention reads, however short a step's spans are."""
        """How many block tables the layers index."""
        self._adapters = AdapterSlots(adapters or AdapterLimits(), dtype, self.device)
        self._kernels = kernels or Kernels()
        group = group or Alone()
        self._num_ranks = group.size
        self._group_name = group.name if group.size > 1 else None

    def allocate_caches(
        self, specs: Sequence[CacheSpec], num_blocks: int, dtype: torch.dtype | None = None
    ) -> None:
        """Before the first forward pass, and again to change their size."""
        self.cache.allocate(specs, num_blocks, dtype or self.dtype)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._adapters.load(slot, adapter)

    def build_in_pytorch(self, build: Callable[["TorchOps"], Model[Tensor]]) -> Model[Tensor]:
        """For a model that computes with PyTorch itself, and so needs more than `Ops`."""
        return build(self)

    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[Tensor], Tensor]:
        matrix, dtype = self.weights.token_table(table), self.dtype

        def layer(ids: Tensor) -> Tensor:
            x = matrix.rows(ids).dense(dtype)
            return x if scale == 1 else x * scale

        return layer

    def embedding_delta(
        self, table: StoredTensor, scale: float = 1.0
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        reserved, kernels = self._adapters.reserve_embedding(*table.shape), self._kernels
        if reserved is None:
            return lambda x, batch: x
        down, up = reserved
        count, rank, _ = up.shape
        # The lookup takes the place of the first of the kernel's two matmuls, which only scales.
        scaling = torch.eye(rank, dtype=self.dtype, device=self.device) * scale
        deltas = [(0, Slots(scaling.repeat(count, 1, 1), up))]

        def layer(x: Tensor, batch: ForwardBatch[Tensor]) -> Tensor:
            low = down[batch.lora_slots.clamp(min=0), :, batch.token_ids]
            return kernels.add_deltas(x, low.contiguous(), batch.lora_slots, deltas)

        return layer

    def rotary(self, spec: RotarySpec) -> Callable[[ForwardBatch[Tensor]], Tensor]:
        frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device=self.device)
        magnitude = float(spec.magnitude)

        def layer(batch: ForwardBatch[Tensor]) -> Tensor:
            rates = frequencies
            if len(frequencies) > 1:
                rates = frequencies[batch.arrays[USES_LONG_ROPE.name]]
            return _cos_and_sin(batch.positions[:, None].float() * rates, magnitude)

        return layer

    def multi_axis_rotary(
        self, spec: MultiAxisRotarySpec
    ) -> Callable[[ForwardBatch[Tensor]], Tensor]:
        frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device=self.device)
        axes, magnitude = torch.tensor(spec.axes, device=self.device), float(spec.magnitude)

        def layer(batch: ForwardBatch[Tensor]) -> Tensor:
            positions = torch.stack([batch.arrays[given.name] for given in spec.positions], dim=1)
            return _cos_and_sin(positions.index_select(1, axes).float() * frequencies, magnitude)

        return layer

    def norm(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        kernels, norm = self._kernels, self._norm(spec)
        return lambda x: kernels.norm(x, norm)

    def add_norm(
        self, spec: NormSpec, scale: float = 1.0
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        return AddNormLayer(self._kernels, self._norm(spec), scale)

    def linear(self, *parts: Projection, activation: Activation | None = None) -> Linear:
        tensors, roles = [part.weight for part in parts], [part.role for part in parts]
        layer = self._linear(parts, self.weights.side_by_side(tensors, roles))
        if activation is None:
            return layer
        activate = ACTIVATIONS[activation]
        return lambda x, slots: activate(layer(x, slots))

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        kernels, both = self._kernels, self.linear(gate, up)
        if isinstance(both, LinearLayer) and both.plain:
            return GatedLayer(kernels, both.plain, activation)
        return lambda x, slots: kernels.gated(both(x, slots), activation)

    def head(
        self, projection: Projection, scale: float = 1.0, soft_cap: float | None = None
    ) -> Linear:
        layer = self._linear([projection], [self.weights.token_table(projection.weight)])
        if scale == 1 and soft_cap is None:
            return layer
        return lambda x, slots: cap(layer(x, slots).float() * scale, soft_cap)

    def experts(self, spec: ExpertsSpec) -> Callable[[Tensor], Tensor]:
        stack = functools.partial(self.weights.stack, lookup=self._kernels.experts_take_lookups)
        mlps = spec.experts
        experts = Experts(
            router=self.weights.floats(spec.router, torch.float32),
            gate=stack([mlp.gate.weight for mlp in mlps if mlp.gate is not None]),
            up=stack([mlp.up.weight for mlp in mlps]),
            down=stack([mlp.down.weight for mlp in mlps]),
            activation=mlps[0].activation,
            top_k=spec.top_k,
            renormalize=spec.renormalize,
        )
        kernels = self._kernels
        return lambda x: kernels.experts(x, experts)

    def mixture(self, spec: MixtureSpec) -> Callable[[Tensor, Tensor], Tensor]:
        kernels, mixture = self._kernels, load_mixture(self.weights, spec, self.dtype)
        return lambda x, router_input: kernels.mixture(x, router_input, mixture)

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[Tensor, Tensor | None, ForwardBatch[Tensor]], Tensor]:
        return self._attention(spec, place, None)

    def attention_with_sinks(
        self, spec: AttentionSpec, place: CachePlace, sinks: StoredTensor
    ) -> Callable[[Tensor, Tensor | None, ForwardBatch[Tensor]], Tensor]:
        return self._attention(spec, place, self.weights.floats(sinks, torch.float32))

    def attention_with_bias(
        self, spec: AttentionSpec, place: CachePlace, bias: StoredTensor
    ) -> Callable[[Tensor, Tensor | None, ForwardBatch[Tensor]], Tensor]:
        return self._attention(spec, place, None, bias=self.weights.floats(bias, torch.float32))

    def attention_in_ranges(
        self, spec: AttentionSpec, place: CachePlace, sight: Sight
    ) -> Callable[[Tensor, Tensor | None, ForwardBatch[Tensor]], Tensor]:
        return self._attention(spec, place, None, sight)

    def _attention(
        self,
        spec: AttentionSpec,
        place: CachePlace,
        sinks: Tensor | None,
        sight: Sight | None = None,
        bias: Tensor | None = None,
    ) -> Callable[[Tensor, Tensor | None, ForwardBatch[Tensor]], Tensor]:
        query, key = (self._norm(n) if n else None for n in (spec.query_norm, spec.key_norm))
        layer = Attention(spec, place.group, query, key, sinks, sight, bias)
        self.num_groups = max(self.num_groups, place.group + 1)
        kernels, pools, index = self._kernels, self.cache.pools, place.cache
        attend = kernels.attention if layer.is_plain else kernels.extended_attention
        return lambda qkv, angles, batch: attend(qkv, angles, batch, pools[index], layer)

    def write_cache(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], None]:
        self.num_groups = max(self.num_groups, place.group + 1)
        write, pools, index, group = self._write_cache, self.cache.pools, place.cache, place.group

        def layer(kv: Tensor, batch: ForwardBatch[Tensor]) -> None:
            spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
            write(pools[index], kv, *spans, group)

        return layer

    def cross_attention(
        self, spec: AttentionSpec, place: CachePlace, length: int
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        self.num_groups = max(self.num_groups, place.group + 1)
        self.cross_length = max(self.cross_length, length)
        attend, pools, index = self._kernels.cross_attention, self.cache.pools, place.cache
        settings = place.group, float(spec.scale), length
        return lambda queries, batch: attend(queries, batch, pools[index], *settings)

    def latent_attention(
        self, spec: LatentAttentionSpec, place: CachePlace
    ) -> Callable[[Tensor, Tensor, Tensor, ForwardBatch[Tensor]], Tensor]:
        def load(heads: Sequence[Projection]) -> HeadMatrices:
            shape = len(heads), *heads[0].weight.shape
            stack = torch.empty(shape, dtype=self.dtype, device=self.device)
            for head, memory in zip(heads, stack, strict=True):
                self.weights.floats(head.weight, memory=memory)
            return HeadMatrices(stack, *self._adapters.reserve_heads(heads) or ())

        matrices = load(spec.keys), load(spec.values)
        layer = LatentAttention(*matrices, self._norm(spec.norm), place.group, float(spec.scale))
        self.weights.widest = max(self.weights.widest, spec.num_heads * spec.cache.width)
        self.num_groups = max(self.num_groups, place.group + 1)
        attend, pools, index = self._kernels.latent_attention, self.cache.pools, place.cache
        return lambda x, latents, angles, batch: attend(
            x, latents, angles, batch, pools[index], layer
        )

    def short_conv(
        self, spec: ShortConvSpec, places: Sequence[CachePlace]
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        weight = self.weights.floats(spec.weight, torch.float32)
        bias = None if spec.bias is None else self.weights.floats(spec.bias, torch.float32)
        self.num_groups = max(self.num_groups, *(place.group + 1 for place in places))
        convolve, pools, shares = self._short_conv, self.cache.pools, spec.shares(places)

        def layer(gated: Tensor, batch: ForwardBatch[Tensor]) -> Tensor:
            out = gated.new_empty((gated.shape[0], weight.shape[0]))
            spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
            for place, first, count in shares:
                cache = pools[place.cache]
                convolve(out, gated, weight, bias, cache, *spans, place.group, first, count)
            return out

        return layer

    def recurrence(self, spec: RecurrenceSpec) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        kernels, states = self._kernels, self.states
        layer = Recurrence.load(spec, self.weights, states)
        return lambda x, batch: kernels.recurrence(x, batch, states.slots, layer)

    def sigmoid_gate(self) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda x, gates: (x * gates.float().sigmoid()).to(x.dtype)

    def norm_across_ranks(self, spec: NormSpec) -> Callable[[Tensor], Tensor]:
        kernels, norm = self._kernels, self._norm(spec)
        width = len(norm.weight) * self._num_ranks

        def layer(x: Tensor) -> Tensor:
            mean = self.all_reduce(kernels.sum_squares(x)) / width
            return (x * torch.rsqrt(mean + norm.eps) * norm.weight).to(x.dtype)

        return layer

    def head_norm(self, head_dim: int, eps: float) -> Callable[[Tensor], Tensor]:
        ones = torch.ones(head_dim, dtype=torch.float32, device=self.device)
        kernels, norm = self._kernels, Norm(ones, None, float(eps), False)
        return lambda x: kernels.norm(x.reshape(-1, head_dim), norm).reshape(x.shape)

    def scale(self, factor: StoredTensor) -> Callable[[Tensor], Tensor]:
        weight = self.weights.floats(factor, torch.float32)
        return lambda x: (x * weight).to(x.dtype)

    def standardize(self, shift: StoredTensor, scale: StoredTensor) -> Callable[[Tensor], Tensor]:
        offsets, factors = (self.weights.floats(each, torch.float32) for each in (shift, scale))
        return lambda x: ((x - offsets) * factors).to(x.dtype)

    def clamp(
        self, low: StoredTensor, high: StoredTensor, activation: Activation | None
    ) -> Callable[[Tensor], Tensor]:
        activate = ACTIVATIONS[activation] if activation else lambda x: x
        least, most = (self.weights.floats(each, torch.float32) for each in (low, high))
        return lambda x: activate(x.float().clamp(least, most)).to(x.dtype)

    def position_scale(
        self, beta: float, period: int
    ) -> Callable[[Tensor, ForwardBatch[Tensor]], Tensor]:
        def layer(x: Tensor, batch: ForwardBatch[Tensor]) -> Tensor:
            periods = (batch.positions[:, None] // period).float()
            return (x * (1 + beta * periods.log1p())).to(x.dtype)

        return layer

    def multiply(self) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda x, y: x * y

    def concat(self) -> Callable[[Sequence[Tensor]], Tensor]:
        return lambda parts: torch.cat(list(parts), dim=1)

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        return self._kernels.add(x, residual, scale)

    def spread(self, columns: Ints, width: int, fill: float) -> Callable[[Tensor], Tensor]:
        index = torch.tensor(columns, dtype=torch.long, device=self.device)
        return lambda x: x.new_full((x.shape[0], width), fill).index_copy(1, index, x)

    def place_rows(self, x: Tensor | None, patches: Tensor, indices: Tensor) -> Tensor:
        shape = indices.shape[0], patches.shape[1]
        out = torch.zeros(shape, dtype=self.dtype, device=self.device) if x is None else x.clone()
        place_rows(out, patches, indices)
        return out

    def merge_rows(self, x: Tensor, rows: Tensor, count: int, merging: Merging) -> Tensor:
        out = torch.empty((rows.shape[0], count, x.shape[1]), dtype=x.dtype, device=x.device)
        rows_ending_at(out, x, rows)
        return out.flatten(1) if merging == "concat" else out.float().mean(dim=1).to(x.dtype)

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return gather_rows(x, rows)

    def pool(self, x: Tensor, pooling: Pooling, batch: ForwardBatch[Tensor]) -> Tensor:
        return pool(x, batch.logit_rows, batch.positions, pooling)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._group_name is None:
            return x
        collectives = torch.ops._c10d_functional
        total: Tensor = collectives.wait_tensor(collectives.all_reduce(x, "sum", self._group_name))
        return total

    def _norm(self, spec: NormSpec) -> Norm:
        bias = None if spec.bias is None else self.weights.floats(spec.bias, torch.float32)
        weight = self.weights.floats(spec.weight, torch.float32)
        return Norm(weight, bias, float(spec.eps), spec.centered)

    def _linear(self, parts: Sequence[Projection], matrices: Sequence[AnyMatrix]) -> Linear:
        """Each of `matrices` holds a run of the parts."""
        starts = list(itertools.accumulate((part.weight.shape[0] for part in parts), initial=0))
        cuts = itertools.accumulate((len(matrix.values) for matrix in matrices), initial=0)
        shares = [parts[a:b] for a, b in itertools.pairwise(map(starts.index, cuts))]
        matmuls = [Matmul(m, self._bias(share)) for m, share in zip(matrices, shares, strict=True)]
        deltas = [
            (start, reserved)
            for part, start in zip(parts, starts, strict=False)
            if (reserved := self._adapters.reserve(part)) is not None
        ]
        return LinearLayer(self._kernels, matmuls, deltas)

    def _bias(self, parts: Sequence[Projection]) -> Tensor | None:
        if all(part.bias is None for part in parts):
            return None
        widths = [part.weight.shape[0] for part in parts]
        bias = torch.zeros(sum(widths), dtype=self.dtype, device=self.device)
        for part, share in zip(parts, torch.split(bias, widths), strict=True):
            if part.bias is not None:
                self.weights.floats(part.bias, memory=share)
        return bias
