"""Which form each matrix, and the KV cache, takes in memory."""

import math
from dataclasses import dataclass

from tokenmill.backends.cpu._native import CacheFormat, Format
from tokenmill.backends.weights import Role
from tokenmill.checkpoints.checkpoint import QuantizedFormat, WeightFormat
from tokenmill.config.sections import BackendConfig

FLOAT_FORMATS = {"float32": Format.FLOAT32, "float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16}
_CODE_FORMATS = ((4, 32, Format.INT4), (5, 32, Format.INT5), (6, 16, Format.INT6))


@dataclass(frozen=True)
class Encoding:
    format: Format
    group: int = 0
    has_offsets: bool = False
    balanced: bool = False
    """Whether each input gets a scale of its own before the weights are rounded."""

    @property
    def is_narrow(self) -> bool:
        return self.format in (code_format for _, _, code_format in _CODE_FORMATS)

    def __str__(self) -> str:
        return self.format.name.lower().removeprefix("bounded_")


WORDS = Encoding(Format.INT16, 256)
"""As precise as float16, at twice the multiplications per instruction on x86."""


def choose_encoding(
    role: Role, stored: WeightFormat, config: BackendConfig, instruction_set: str
) -> Encoding:
    """Sensitive weights are at most half of any block, so `int4` averages less than 5 bits."""
    if role == "exact":
        return Encoding(FLOAT_FORMATS[stored] if isinstance(stored, str) else Format.FLOAT32)
    if isinstance(stored, QuantizedFormat):
        return _same_grid(stored)
    if config.quantization == "int4" and role != "table":
        return Encoding(Format.INT5 if role == "sensitive" else Format.INT4, 32, balanced=True)
    if config.quantization and instruction_set == "avx2":
        return Encoding(Format.BOUNDED_INT8, 32)
    if config.quantization:
        return Encoding(Format.INT8, 64)
    if config.dtype != "auto":
        return Encoding(FLOAT_FORMATS[config.dtype])
    if _multiplies_words_fast(instruction_set):
        return WORDS
    return Encoding(Format.BFLOAT16 if stored == "bfloat16" else Format.FLOAT16)


def choose_cache_format(config: BackendConfig, instruction_set: str) -> CacheFormat:
    if config.kv_cache_dtype != "auto":
        return CacheFormat[config.kv_cache_dtype.upper()]
    asks_for_floats = config.dtype != "auto" and not config.quantization
    if _multiplies_words_fast(instruction_set) and not asks_for_floats:
        return CacheFormat.INT16
    return CacheFormat.FLOAT16


def _multiplies_words_fast(instruction_set: str) -> bool:
    return instruction_set.startswith("avx")


def _same_grid(stored: QuantizedFormat) -> Encoding:
    """The smallest encoding that holds every code. Longer groups repeat their scale."""
    for bits, group, code_format in _CODE_FORMATS:
        if stored.bits <= bits and stored.group_size % group == 0:
            return Encoding(code_format, group, stored.has_offsets)
    return Encoding(Format.INT8, math.gcd(stored.group_size, 128), stored.has_offsets)
