"""One layer of attention, called as `Kernels` are, over contexts that no step had to compute."""

import itertools
from dataclasses import dataclass

import torch

from tests.support.fake_gpu import INTERPRETED
from tests.support.ops import error
from tokenmill.backends.batch import ForwardBatch, Input
from tokenmill.backends.ops import AttentionSpec, CacheSpec, Sight
from tokenmill.backends.torch.cache import PagedCache, write_slots
from tokenmill.backends.torch.cuda.ops import TritonKernels
from tokenmill.backends.torch.kernels import Attention, Kernels, LatentAttention, Norm
from tokenmill.backends.torch.latent_attention import HeadMatrices
from tokenmill.config.sections import BLOCK_SIZE

PLACE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
FAST, INVARIANT = TritonKernels(invariant=False), TritonKernels(invariant=True)
RANGES = Sight(Input("begins", "token"), Input("ends", "token"))
"""See `Layer.batch`."""
ROTARY_DIM = 8


def random(*shape, seed=0):
    """Exact in 16 bits."""
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return numbers.bfloat16().half().float().to(PLACE)


def distance(actual, expected):
    return error(actual.float().cpu().numpy(), expected.float().cpu().numpy())


@dataclass
class Layer:
    """Sequences of `length` positions, all alike. A span is (start, end) in one of its own."""

    length: int
    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    dtype: torch.dtype = torch.float16
    cache_dtype: torch.dtype | None = None
    kind: str = "self"
    """Or `cross`, to the whole length, or `latent`."""
    window: int | None = None
    causal: bool = True
    sinks: bool = False
    bias: bool = False
    sight: Sight | None = None

    def __post_init__(self):
        self.stored = CacheSpec(self.kv_heads, self.dim)
        if self.kind == "latent":
            self.stored = CacheSpec(1, (self.dim + 16) // 2)
        self.cached = random(2, self.length, self.stored.num_kv_heads, self.stored.head_dim)
        """The keys and values before each span."""
        self.inputs = random(self.length, (self.heads + 2 * self.kv_heads) * (self.dim + 8), seed=1)

    def batch(self, spans, padding=0):
        """Its ranges reach back to a multiple of 700, and on to the next of 4."""
        positions = [p for span in spans for p in range(*span)] + [0] * 2 * padding
        offsets = [0, *itertools.accumulate(end - start for start, end in spans)]
        width = -(-self.length // BLOCK_SIZE)
        blocks = torch.randperm(len(spans) * width, generator=torch.Generator().manual_seed(0))
        arrays = {
            "positions": positions,
            "lora_slots": [-1] * len(positions),
            "span_offsets": offsets + offsets[-1:] * padding,
            "span_tables": [*range(len(spans))] + [0] * padding,
            "block_tables": blocks.view(1, len(spans), width).tolist(),
            "begins": [p // 700 * 700 for p in positions],
            "ends": [p // 4 * 4 + 4 for p in positions],
        }
        ints = {"dtype": torch.int32, "device": PLACE}
        return ForwardBatch(**{name: torch.tensor(each, **ints) for name, each in arrays.items()})

    def pool(self, spans, batch, dtype):
        """Whatever no span may read is NaN."""
        cache = PagedCache(PLACE)
        cache.allocate([self.stored], batch.block_tables.numel(), dtype)
        cache.pools[0].view(torch.uint8).fill_(0xFF)
        for (start, _), table in zip(spans, batch.block_tables[0], strict=True):
            oldest = max(start - self.window + 1, 0) if self.window else 0
            at = torch.arange(oldest, self.length if self.kind == "cross" else start, device=PLACE)
            slots = table[at // BLOCK_SIZE].long() * BLOCK_SIZE + at % BLOCK_SIZE
            latent_dim = self.dim * (self.kind == "latent")
            write_slots(cache.pools[0], slots, self.cached[:, at], latent_dim)
        return cache.pools[0]

    def call(self, kernels, batch, pool, dtype):
        heads, dim, scale = self.heads, self.dim, 2 * self.dim**-0.5
        x = self.inputs[batch.positions].to(dtype)
        turns = batch.positions[:, None] * torch.linspace(0.1, 1, ROTARY_DIM // 2, device=PLACE)
        angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        if self.kind == "cross":
            queries = x[:, : heads * dim].contiguous()
            return kernels.cross_attention(queries, batch, pool, 0, scale, self.length)
        if self.kind == "latent":
            same = HeadMatrices(torch.eye(dim, dtype=dtype, device=PLACE).repeat(heads, 1, 1))
            norm = Norm(torch.ones(dim, device=PLACE), None, 1e-5, False)
            queries, latents = x[:, : heads * (dim + ROTARY_DIM)], x[:, -dim - ROTARY_DIM :]
            layer = LatentAttention(same, same, norm, 0, scale)
            inputs = queries.contiguous(), latents.contiguous(), angles
            return kernels.latent_attention(*inputs, batch, pool, layer)
        spec = AttentionSpec(heads, self.kv_heads, dim, scale, self.window, causal=self.causal)
        sinks = 7 + random(heads) if self.sinks else None
        bias = random(heads, 801) if self.bias else None
        qkv = x[:, : (heads + 2 * self.kv_heads) * dim].contiguous()
        layer = Attention(spec, 0, None, None, sinks, self.sight, bias)
        return kernels.attention(qkv, angles, batch, pool, layer)

    def run(self, kernels, *spans, padding=0):
        batch = self.batch(spans, padding)
        pool = self.pool(spans, batch, self.cache_dtype or self.dtype)
        return self.call(kernels, batch, pool, self.dtype)[: int(batch.span_offsets[-1])]

    def expected(self, *spans, cache_dtype=None):
        """By the reference, in float32."""
        batch = self.batch(spans)
        pool = self.pool(spans, batch, cache_dtype or self.cache_dtype or self.dtype)
        return self.call(Kernels(), batch, pool, torch.float32)
