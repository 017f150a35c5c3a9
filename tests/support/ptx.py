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
}


def inline_asm(builder, text, constraints, inputs, types, is_pure, pack):
    """For operands that each fill one 32-bit register with two numbers."""
    assert (pack, constraints) == (2, ",".join(["=r"] * len(types) + ["r"] * len(inputs)))
    words = [np.ascontiguousarray(x.data).view(np.uint32) for x in inputs]
    registers = {f"${index}": x for index, x in enumerate(words, len(types))}

    def read(name):
        return registers[name] if name in registers else np.full_like(words[0], int(name, 0))

    for statement in filter(None, map(str.strip, text.strip("{}").split(";"))):
        name, target, *sources = statement.replace(",", " ").split()
        if name != ".reg":
            registers[target] = _INSTRUCTIONS[name](*map(read, sources))

    def result(index):
        dtype = types[index].scalar  # The interpreter keeps bfloat16 as its bits.
        data = registers[f"${index}"].view(np.uint16 if dtype == tl.bfloat16 else np.float16)
        return TensorHandle(data, dtype)

    return SimpleNamespace(get_result=result)
