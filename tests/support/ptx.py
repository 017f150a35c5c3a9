"""What Triton's interpreter lacks: the PTX that the kernels inline, and `fma` of 16-bit floats."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "fp16": np.float16, "fp32": np.float32}


def _fma(kind, *operands):
    """Of any arrays with the bits of such floats."""
    a, b, c = (np.ascontiguousarray(x).view(_FLOATS[kind]).astype(np.float64) for x in operands)
    return (a * b + c).astype(_FLOATS[kind]).view(operands[0].dtype)


def fma(builder, *operands):
    dtype = operands[0].dtype.scalar
    return TensorHandle(_fma(dtype.name, *np.broadcast_arrays(*(x.data for x in operands))), dtype)


def to_e4m3(floats):
    """As `cvt.rn.satfinite` rounds."""
    return floats.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def _to_e4m3_pair(high, low):
    high, low = (to_e4m3(x.view(np.float32)).astype(np.uint16) for x in (high, low))
    return high << 8 | low


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table.flat[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shr.b32": lambda a, b: a >> b,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": lambda *operands: _fma("bf16", *operands),
    "fma.rn.f16x2": lambda *operands: _fma("f16", *operands),
    "cvt.rn.satfinite.e4m3x2.f32": _to_e4m3_pair,
}
_HELD_AS = {tl.bfloat16: np.uint16, tl.float16: np.float16, tl.float8e4nv: np.uint8}
"""How the interpreter holds each type of result."""


def inline_asm(builder, text, constraints, inputs, types, is_pure, pack):
    """For pairs of numbers. A pair of float32 inputs takes two registers, and any other one."""
    words = []
    for x in inputs:
        whole, count = np.ascontiguousarray(x.data).view(np.uint32), x.data.itemsize // 2
        words += [whole[..., first::count] for first in range(count)]
    outputs = ["=h" if each.scalar == tl.float8e4nv else "=r" for each in types]
    assert (pack, constraints) == (2, ",".join(outputs + ["r"] * len(words)))
    registers = {f"${index}": x for index, x in enumerate(words, len(types))}

    def read(name):
        return registers[name] if name in registers else np.full_like(words[0], int(name, 0))

    for statement in filter(None, map(str.strip, text.strip("{}").split(";"))):
        name, target, *sources = statement.replace(",", " ").split()
        if name != ".reg":
            registers[target] = _INSTRUCTIONS[name](*map(read, sources))

    def result(index):
        dtype = types[index].scalar
        return TensorHandle(registers[f"${index}"].view(_HELD_AS[dtype]), dtype)

    return SimpleNamespace(get_result=result)
