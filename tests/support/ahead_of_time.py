"""Compiles the kernels for a GPU that is not here, through the launchers that a model calls.

    TRITON_INTERPRET=0 python -m tests.support.ahead_of_time 90 essential

prints a line of JSON for each compiled kernel, with its shared memory, registers and spills.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.fake_gpu import SPECS
from tokenmill.backends.batch import STATE_SOURCES, STATE_TARGETS, Input
from tokenmill.backends.ops import AttentionSpec, CacheSpec, NormSpec, RecurrenceSpec, Sight
from tokenmill.backends.torch.adapters import Slots
from tokenmill.backends.torch.cache import PagedCache
from tokenmill.backends.torch.cuda.kernels.attention.cross import write_cache
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.kernels.matmul.fp8 import round_inputs
from tokenmill.backends.torch.cuda.kernels.penalties import TokenCounts, demanding_penalties
from tokenmill.backends.torch.cuda.kernels.pooling import pool
from tokenmill.backends.torch.cuda.kernels.short_conv import short_conv
from tokenmill.backends.torch.cuda.ops import TritonKernels
from tokenmill.backends.torch.cuda.padding import FixedInputs, mixed_shape
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, demanding_batch, sample
from tokenmill.backends.torch.cuda.tuning.tiles import attach, specs_of
from tokenmill.backends.torch.experts import Mixture, Router
from tokenmill.backends.torch.kernels import Attention, Experts, LatentAttention, Matmul, Norm
from tokenmill.backends.torch.latent_attention import HeadMatrices
from tokenmill.backends.torch.recurrence import Recurrence
from tokenmill.backends.torch.weights import nibbles
from tokenmill.backends.torch.weights.fp8 import FP8
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.backends.torch.weights.matrix import Matrix, quantize
from tokenmill.config.sections import BLOCK_SIZE, StepLimits

LIMITS = StepLimits(256, 512, 256)
FAST, INVARIANT = TritonKernels(invariant=False), TritonKernels(invariant=True)
WIDTH = 4096
BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def norm(width, centered=False):
    return Norm(torch.empty(width), torch.empty(width) if centered else None, 1e-5, centered)


def batch_of(shape):
    return FixedInputs([STATE_SOURCES, STATE_TARGETS], [shape], LIMITS, empty(0)).view(shape)


def pool_of(kv_heads, dim, dtype):
    cache = PagedCache(torch.device("cpu"))
    cache.allocate([CacheSpec(kv_heads, dim)], 1, dtype)
    return cache.pools[0]


def attend(kernels, tokens, heads, kv_heads, dim, dtype=BF16, pairs=None, normed=False, **settings):
    extras = [settings.pop(name, None) for name in ("sinks", "sight", "bias")]
    cache = pool_of(kv_heads, dim, settings.pop("cache", dtype))
    spec = AttentionSpec(heads, kv_heads, dim, dim**-0.5, **settings)
    kernels.attention(
        empty(tokens, (heads + 2 * kv_heads) * dim, dtype=dtype),
        None if pairs == 0 else torch.empty(tokens, 2 * pairs if pairs else dim),
        batch_of(mixed_shape(tokens, LIMITS)),
        cache,
        Attention(spec, 0, *[norm(dim) if normed else None] * 2, *extras),
    )


def attend_latents(kernels, tokens, heads, key_dim, value_dim, dtype=BF16, rank=0, cache=None):
    def matrices(outputs, inputs):
        slots = [empty(4, heads, rank, n, dtype=dtype) for n in (inputs, outputs) if rank]
        return HeadMatrices(empty(heads, outputs, inputs, dtype=dtype), *slots)

    kernels.latent_attention(
        empty(tokens, heads * (key_dim + 64), dtype=dtype),
        empty(tokens, 576, dtype=dtype),
        torch.empty(tokens, 64),
        batch_of(mixed_shape(tokens, LIMITS)),
        pool_of(1, 288, cache or dtype),
        LatentAttention(matrices(512, key_dim), matrices(value_dim, 512), norm(512), 0, 0.1),
    )


def matrix(bits, dtype=BF16, outputs=128, inputs=WIDTH):
    values = torch.zeros(outputs, inputs, dtype=dtype)
    held = quantize(values, bits) if bits else Matrix(values)
    if bits == 4 and inputs % nibbles.BLOCK == 0:
        return held._replace(values=nibbles.repack(held.values))
    return held


def fuse(kernels, rows, bits, group=32, scale_type=BF16):
    """The middle of a block of Llama-3.1-8B."""

    def matmul(outputs):
        values = empty(outputs, WIDTH * bits // 16, dtype=BF16 if bits == 16 else torch.int16)
        scales = None if bits == 16 else empty(outputs, WIDTH // group, dtype=scale_type)
        return Matmul(
            Matrix(values.view(torch.int8) if bits == 8 else values, scales, scales), None
        )

    x = empty(rows, WIDTH)
    kernels.product_norm_gated(x, x, matmul(WIDTH), norm(WIDTH), 1.0, matmul(28672), "silu")


def lookup(bits, group, dtype, block=None, offsets=False):
    values = empty(WIDTH, WIDTH * bits // 8, dtype=torch.uint8)
    scales = empty(WIDTH, WIDTH // group, dtype=dtype)
    factors = torch.empty(WIDTH, WIDTH // block) if block else None
    shifts, shift_factors = (scales, factors) if offsets else (None, None)
    return LookupMatrix(values, scales, shifts, factors, shift_factors, torch.empty(2**bits))


def mix(rows, bits, dtype=BF16, ordered=False):
    def stack(outputs, inputs):
        one = matrix(bits, dtype, outputs, inputs)
        one = one._replace(column_order=empty(inputs, dtype=torch.int32) if ordered else None)
        return Matrix(*(None if field is None else torch.stack([field] * 8) for field in one))

    up = stack(256, 256)
    layer = Experts(torch.zeros(8, 256), up, up, up, "silu", 2, True)
    FAST.experts(torch.zeros(rows, 256, dtype=dtype), layer)


def mix_in_groups(gated):
    """With GLM-4.5's number of experts, and everything that a router or an expert may have."""
    up, vector = Matrix(empty(160, 64, 64)), torch.empty(160)
    router = Router(torch.zeros(160, 64), 8, True, vector, 2.5, vector, True, vector, 8, 4)
    count, clamped = (3, (1.702, 7.0)) if gated else (2, None)
    layer = Mixture(router, [up] * count, [empty(160, 64)] * count, "relu2", clamped)
    FAST.mixture(*[torch.zeros(1, 64, dtype=BF16)] * 2, layer)


def adapt(rank, dtype=BF16):
    slots = Slots(empty(8, rank, WIDTH, dtype=dtype), empty(8, rank, WIDTH, dtype=dtype))
    x = empty(8, WIDTH, dtype=dtype)
    FAST.add_deltas(x, x, empty(8, dtype=torch.int32), [(0, slots)])


def draw(vocabulary, dtype=BF16):
    draws = demanding_batch(1)
    for mode in ("processed_logits", "raw_logprobs"):
        arrays = (a if a.dtype == "f4" else a.view("i4") for a in arrays_to_upload(draws, mode))
        uploaded = list(map(torch.from_numpy, arrays))
        results = sample(empty(1, vocabulary, dtype=dtype), draws, uploaded, mode)
    resolve_ids(empty(1, dtype=torch.int32), results)
    uploaded = [torch.from_numpy(array.ravel()) for array in demanding_penalties()]
    TokenCounts(1).penalize(empty(1, vocabulary, dtype=torch.float32), uploaded, results)


def cross_attend(tokens):
    batch, cache = batch_of(mixed_shape(tokens, LIMITS)), empty(2, 1, BLOCK_SIZE, 20, 64)
    spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
    write_cache(cache, empty(tokens, 2560), *spans, 0)
    FAST.cross_attention(empty(tokens, 1280), batch, cache, 0, 0.125, 1500)


def convolve():
    batch, cache = batch_of(mixed_shape(8, LIMITS)), empty(2, 1, BLOCK_SIZE, 8, 64)
    spans = batch.positions, batch.span_offsets, batch.span_tables, batch.block_tables
    weight, bias = torch.empty(2048, 3), torch.empty(2048)
    short_conv(empty(8, 2048), empty(8, 3 * 2048), weight, bias, cache, *spans, 0, 1024, 1024)


def recur(rule, heads, key_heads, key_dim, value_dim, norm_group, dtype=BF16):
    sizes, width = (heads, key_heads, key_dim, value_dim), heads * value_dim
    spec = RecurrenceSpec(rule, *sizes, [], [], None, None, NormSpec(None, 1e-6), norm_group)
    channels, each = spec.num_channels, torch.empty(heads)
    if rule == "delta":
        bias, skip, gain, scalars = None, None, torch.empty(value_dim), 2 * heads
    else:
        bias, skip, gain, scalars = torch.empty(channels), each, torch.empty(width), heads
    layer = Recurrence(spec, 0, torch.empty(channels, 4), bias, each, each, skip, gain)
    x = empty(8, channels + width + scalars, dtype=dtype)
    FAST.recurrence(x, batch_of(mixed_shape(8, LIMITS)), torch.empty(1, 1024), layer)


def essential():
    """Every kernel at least once, in bfloat16 and the sizes of Llama-3.1-8B."""
    x, ints = empty(8, WIDTH), empty(8, dtype=torch.int32)
    FAST.add_norm(x, x, norm(WIDTH), 1.0)
    attend(FAST, 512, 32, 8, 128)
    attend_latents(FAST, 1, 16, 128, 128)
    fuse(FAST, 8, 4)
    mix(1, 0)
    adapt(16)
    pool(x, ints, ints, True)
    convolve()
    recur("delta", 32, 16, 128, 128, 128)
    FAST.sum_squares(x)
    if specs_of(x.device).capability >= 89:
        round_inputs(x, 128)
    draw(128256)


def attentions():
    for tokens in (1, 512):
        cross_attend(tokens)
        attend(FAST, tokens, 32, 8, 64)
        attend(FAST, tokens, 64, 8, 64, window=128, sinks=torch.empty(64))
        attend(FAST, tokens, 12, 12, 64, pairs=0, causal=False, bias=torch.empty(12, 1029))
        attend(FAST, tokens, 8, 4, 256, normed=True, window=1024, soft_cap=50.0)
    own = Input("positions", "token")  # Any integers will do.
    attend(FAST, 512, 16, 16, 80, sight=Sight(own, own, ahead=64))
    attend_latents(FAST, 512, 128, 128, 128, rank=16)
    attend_latents(FAST, 1, 20, 192, 256, torch.float16)
    attend_latents(INVARIANT, 1, 20, 192, 256)
    attend_latents(FAST, 512, 128, 128, 128, torch.float32)
    attend(FAST, 512, 8, 1, 512, normed=True)
    attend(FAST, 1, 32, 8, 128)
    attend(INVARIANT, 1, 32, 8, 128)
    attend(INVARIANT, 1, 32, 8, 64)
    attend(FAST, 512, 28, 4, 128, torch.float16, pairs=48, window=4096)
    attend(FAST, 512, 32, 32, 96)
    attend(FAST, 512, 12, 12, 32, pairs=0, causal=False)
    attend(FAST, 512, 32, 8, 128, torch.float32)
    attend(FAST, 1, 2, 2, 9, pairs=0)
    attend(INVARIANT, 512, 8, 4, 256, normed=True, window=1024)
    attend(FAST, 512, 32, 8, 128, cache=torch.int8)
    attend(INVARIANT, 1, 64, 8, 64, torch.float16, sinks=torch.empty(64), cache=torch.int8)
    attend(FAST, 512, 8, 4, 256, normed=True, cache=torch.int8)
    attend_latents(FAST, 1, 16, 128, 128, cache=torch.int8)


def products():
    for rows in (1, 64, 512):
        for bits in (4, 8):
            FAST.product(empty(rows, WIDTH), matrix(bits, outputs=WIDTH), empty(WIDTH))
    for dtype in (BF16, torch.float16, torch.float32):
        INVARIANT.product(empty(1, WIDTH, dtype=dtype), matrix(0, dtype))
    FAST.product(empty(1, WIDTH, dtype=torch.float32), matrix(4))
    scales = torch.empty(128, WIDTH // 128)
    FAST.product(empty(1, WIDTH, dtype=torch.float16), Matrix(matrix(4).values, scales, scales))
    FAST.product(empty(1, 50), matrix(4, inputs=50))
    FAST.product(empty(1, 257), matrix(8, inputs=257))
    for rows in (1, 64, 512):
        FAST.lookup_product(empty(rows, WIDTH), lookup(2, 16, torch.int8, 256, offsets=True))
        FAST.lookup_product(empty(rows, WIDTH), lookup(4, 32, BF16))
        FAST.lookup_product(empty(rows, WIDTH), lookup(8, 128, torch.float32))
    mix(512, 0)
    mix(1024, 0)
    mix(1, 4, ordered=True)
    mix_in_groups(gated=True)
    mix_in_groups(gated=False)


def repacked():
    for rows in (1, 64, 512):
        fuse(FAST, rows, 4)
    fuse(FAST, 1, 4, 128, torch.float16)  # As GPTQ and AWQ have it.


def invariant():
    """Each size of tile that is a default."""
    for rows in (1, 32, 64, 256, 4096):
        for bits, group in ((16, None), (8, 64), (4, 32)):
            fuse(INVARIANT, rows, bits, group)
    for rows in (1, 64):
        fuse(INVARIANT, rows, 4, 128, torch.float16)


def fp8_matrix(outputs, inputs, group=None, stack=()):
    scales = torch.empty(*stack, outputs, inputs // (group or inputs))
    return Matrix(empty(*stack, outputs, inputs, dtype=FP8), scales)


def fp8_products():
    """With scales by row and by block, the default tiles for each count of rows."""
    for group, rows in itertools.product((None, 128), (1, 32, 256, 4096)):
        first, second = (Matmul(fp8_matrix(n, WIDTH, group), None) for n in (WIDTH, 28672))
        x, kernels = empty(rows, WIDTH), FAST if group or rows <= 256 else INVARIANT
        kernels.product_norm_gated(x, x, first, norm(WIDTH), 1.0, second, "silu")
    round_inputs(empty(512, 14336), 14336)
    FAST.product(empty(1, 576, dtype=torch.float16), fp8_matrix(960, 576), empty(960))
    FAST.product(empty(1, WIDTH), fp8_matrix(WIDTH, WIDTH, 32))
    for rows in (1, 512):
        up = fp8_matrix(1024, 1024, 128, [8])
        layer = Experts(torch.zeros(8, 1024), up, up, up, "silu", 2, True)
        FAST.experts(torch.zeros(rows, 1024, dtype=BF16), layer)


def weight_only_fp8():
    for group, rows in itertools.product((WIDTH, 128), (1, 512)):
        FAST.lookup_product(empty(rows, WIDTH), lookup(8, group, torch.float32))


def others():
    for dtype in (torch.float16, torch.float32):
        x = empty(8, 5376, dtype=dtype)
        FAST.norm(x, norm(5376, centered=True))
        FAST.add(x, x, 0.5)
        adapt(128, dtype)
    adapt(8)
    recur("mamba", 48, 1, 128, 64, 3072)
    recur("mamba", 128, 8, 128, 80, 1280, torch.float16)
    recur("delta", 6, 2, 9, 35, 35, torch.float32)
    for activation in ("gelu", "gelu_tanh", "relu", "tanh"):
        FAST.gated(empty(8, WIDTH), activation)
    pool(x, *[empty(8, dtype=torch.int32)] * 2, False)
    draw(50257, torch.float32)
    draw(320)


def main_loop(ptx):
    """The instructions of the shortest loop that multiplies, without their operands."""
    spans = [
        ptx[start : jump.end()]
        for jump in re.finditer(r"bra(?:\.uni)?\s+(\S+);", ptx)
        if 0 <= (start := ptx.find(f"\n{jump[1]}:")) < jump.start()
    ]
    loop = min((span for span in spans if "mma" in span), key=len, default="")
    return set(re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z]\w*(?:\.\w+)+)", loop, re.MULTILINE))


def report(kernel):
    loop = main_loop(kernel.asm["ptx"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "wide_copies": bool(re.search(r"cp\.async\.cg.*, 0x10", kernel.asm["ptx"])),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        # Data moves between threads by a shuffle, or by a store to shared memory.
        "shuffles": sorted(op for op in loop if op.startswith(("shfl", "st.shared", "stmatrix"))),
        "waiting_loads": sorted(op for op in loop if op.startswith("ld.global")),
        "multiplies": sorted(op for op in loop if op.startswith(("mma", "wgmma.mma"))),
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
        "fp8": sorted(set(re.findall(r"\b(?:wgmma|mma|cvt)\S*e4m3\S*", kernel.asm["ptx"]))),
    }


def main(capability, *groups):
    target, run, seen = GPUTarget("cuda", int(capability), 32), triton.JITFunction.run, set()
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    attach(torch.device("cpu"), SPECS[int(capability)])

    def compile_only(function, *args, grid, warmup, **constants):
        kernel = run(function, *args, grid=grid, warmup=True, **constants)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            types = sorted({str(arg.dtype) for arg in args if isinstance(arg, torch.Tensor)})
            print(json.dumps(report(kernel) | {"types": types} | constants), flush=True)

    triton.JITFunction.run = compile_only
    torch.set_num_threads(1)
    for group in groups:
        globals()[group]()


if __name__ == "__main__":
    main(*sys.argv[1:])
