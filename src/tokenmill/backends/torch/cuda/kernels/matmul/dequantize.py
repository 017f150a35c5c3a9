"""A tile of quantized weights as floats, inside the loop of a matmul.

Between the loads and the result there are only elementwise ops and views. So Triton loads the codes
in the layout of the tensor cores' operand, and the floats never pass through shared memory.
"""

import triton
import triton.language as tl


def _unpacking(magic: int, one: int, minus: int) -> tl.constexpr:
    """PTX from two words of `nibbles.repack` to four pairs of 16-bit floats, `nibble - 8`.

    `magic` is a float whose last bit counts one, so a nibble can be ORed into it. The `fma` with
    `one` then adds `minus`, which is `-(magic + 8)`: sm_80 cannot subtract bfloat16.
    """
    kind = "bf16x2" if one == 0x3F80 else "f16x2"
    magic, one, minus = (bits * 0x10001 for bits in (magic, one, minus))
    lines = [".reg .b32 words, t, one, minus", "mov.b32 words, $4"]
    lines += [f"mov.b32 one, {one:#x}", f"mov.b32 minus, {minus:#x}"]
    for nibble in range(4):
        lines += [
            f"shr.b32 t, words, {4 * nibble}",
            f"lop3.b32 t, t, 0xF000F, {magic:#x}, 0xEA",  # (t & mask) | magic
            f"fma.rn.{kind} ${nibble}, t, one, minus",
        ]
    return tl.constexpr("{ " + "; ".join(lines) + "; }")


_TO_BFLOAT16 = _unpacking(0x4300, 0x3F80, 0xC308)
_TO_FLOAT16 = _unpacking(0x6400, 0x3C00, 0xE408)


@triton.jit
def _unpack(words: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """The signed codes, exactly: in float16 if that is `dtype`, or else in bfloat16."""
    LINES: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    blocks = tl.reshape(words, [LINES, WORDS // 16, 16])
    if dtype == tl.float16:
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_FLOAT16, "=r,=r,=r,=r,r", [blocks], (tl.float16,) * 4, True, 2
        )
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_BFLOAT16, "=r,=r,=r,=r,r", [blocks], (tl.bfloat16,) * 4, True, 2
        )
    codes = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), [0, 1, 3, 4, 2])
    return tl.reshape(codes, [LINES, 4 * WORDS])


@triton.jit
def _widen_fp8(codes: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """`levels[codes]` for 8-bit floats, by moving their bits: sm_80 has no such type.

    Under the sign, a code's seven bits become the end of a float32's exponent and the start of its
    fraction. A power of two then makes up for the bias, for subnormals too.
    """
    signed = codes.to(tl.int8, bitcast=True).to(tl.int32)  # The masks drop the sign's copies.
    if levels.dtype.element_ty == tl.float16:  # E5M2
        values = (signed << 21 & ~0x70000000).to(tl.float32, bitcast=True) * 2.0**112
    else:
        values = (signed << 20 & ~0x78000000).to(tl.float32, bitcast=True) * 2.0**120
    return values


@triton.jit
def _load_scales(
    scales: tl.tensor,
    factors: "tl.tensor | None",
    lines: tl.tensor,
    step: int,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> tl.tensor:
    """A step's [lines, RUNS, 1] scales or offsets."""
    runs = step * RUNS + tl.arange(0, RUNS)
    inside = (runs < INPUTS // RUN)[None, :]
    IS_SHORT: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth == 16
    if BITS < 8 and IS_SHORT and RUNS == 2 and GROUP == RUN and INPUTS % (2 * RUN) == 0:
        # Each thread would load two bytes, and only four or more can be loaded ahead. Not for 8
        # bits, which have no other `join`: one changes which inputs an `mma` sums, and so the bits.
        both = tl.load(scales.to(tl.pointer_type(tl.int32)) + lines * (INPUTS // GROUP // 2) + step)
        found = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
        found = found.to(scales.dtype.element_ty, bitcast=True)
    else:
        at = lines[:, None] * (INPUTS // GROUP) + (runs // (GROUP // RUN))[None, :]
        found = tl.load(scales + at, inside, 0)
    if factors is not None:
        at = lines[:, None] * (INPUTS // BLOCK) + (runs // (BLOCK // RUN))[None, :]
        found = found.to(tl.float32) * tl.load(factors + at, inside, 0.0)
    return found[:, :, None]


@triton.jit
def dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: "tl.tensor | None",
    scale_factors: "tl.tensor | None",
    offset_factors: "tl.tensor | None",
    levels: "tl.tensor | None",
    lines: tl.tensor,
    step: int,
    dtype: tl.dtype,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[lines, DEPTH] weights, each rounded once to `dtype`. A group is made of whole runs."""
    EACH: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // BITS
    at = (step * (DEPTH // EACH) + tl.arange(0, DEPTH // EACH))[None, :]
    stored = tl.load(codes + lines[:, None] * (INPUTS // EACH) + at, at < INPUTS // EACH, 0)
    if codes.dtype.element_ty == tl.int16:
        values = _unpack(stored, dtype)
    elif BITS == 8 and levels is not None:
        values = _widen_fp8(stored, levels)
    else:
        whole = stored.to(tl.int32)
        if BITS < 8:
            whole = tl.interleave(whole & 15, whole >> 4)
        if BITS < 4:
            whole = tl.interleave(whole & 3, whole >> 2)
        if levels is not None:
            values = tl.load(levels + whole)
        else:
            whole += 128 if BITS == 8 else 0
            # These are the bits of 2**23 + whole. A conversion instruction is several times slower.
            values = (whole | 0x4B000000).to(tl.float32, bitcast=True)
            values -= 8388608.0 + (1 << (BITS - 1))
    RUNS: tl.constexpr = DEPTH // RUN
    values = tl.reshape(values, [lines.shape[0], RUNS, RUN])
    scale = _load_scales(scales, scale_factors, lines, step, INPUTS, BITS, GROUP, BLOCK, RUN, RUNS)
    if offsets is not None:
        offset = _load_scales(
            offsets, offset_factors, lines, step, INPUTS, BITS, GROUP, BLOCK, RUN, RUNS
        )
    else:
        offset = tl.full([1, 1, 1], 0, dtype)
    # Where all three have the type of the result, one instruction computes two weights.
    if values.dtype != dtype or scale.dtype != dtype or offset.dtype != dtype:
        values, scale, offset = values.to(tl.float32), scale.to(tl.float32), offset.to(tl.float32)
    scale, offset = tl.broadcast_to(scale, values.shape), tl.broadcast_to(offset, values.shape)
    return tl.reshape(tl.fma(values, scale, offset).to(dtype), [lines.shape[0], DEPTH])
