"""Which form each matrix, and the KV cache, takes in memory."""

import math
from dataclasses import dataclass, replace

from tokenmill.backends.cpu._native import (
    LARGEST_SMALL_LEVEL,
    CacheFormat,
    Format,
    LookupTables,
    Scaling,
)
from tokenmill.backends.weights import Role
from tokenmill.checkpoints.checkpoint import QuantizedFormat, WeightFormat
from tokenmill.checkpoints.coded import CodedFormat
from tokenmill.config.sections import BackendConfig

FLOAT_FORMATS = {"float32": Format.FLOAT32, "float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16}
_CODE_FORMATS = ((4, 32, Format.INT4), (5, 32, Format.INT5), (6, 16, Format.INT6))
_SCALINGS = {"powers": Scaling.POWERS, "multiples": Scaling.MULTIPLES}


@dataclass(frozen=True)
class Encoding:
    format: Format
    group: int = 0
    has_offsets: bool = False
    balanced: bool = False
    """Whether each input gets a scale of its own before the weights are rounded."""
    name: str = ""
    """That of the checkpoint's coded format. The keys of stored KV entries depend on it."""
    levels: tuple[tuple[int, ...], ...] = ()
    """For a lookup format: those of the matrix or its gate, and of its up projection."""
    scaling: Scaling = Scaling.HALVES
    block: int = 0

    @property
    def is_narrow(self) -> bool:
        return bool(self.levels) or self.format in (format for _, _, format in _CODE_FORMATS)

    @property
    def tables(self) -> LookupTables | None:
        padded = [(*levels, *[0] * (16 - len(levels))) for levels in self.levels]
        return LookupTables(padded, self.scaling, self.block) if padded else None

    def __str__(self) -> str:
        return self.name or self.format.name.lower().removeprefix("bounded_")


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


def coded_encoding(stored: CodedFormat) -> Encoding:
    if stored.bits == 8:
        format = Format[stored.name.upper()]
        return Encoding(format, math.gcd(stored.group_size, 128), name=stored.name)
    scaling = _SCALINGS.get(stored.scaling, Scaling.HALVES)
    return replace(_lookup(stored, stored), scaling=scaling, block=stored.block_size)


def shared_encoding(gate: WeightFormat | CodedFormat, up: WeightFormat | CodedFormat) -> Encoding:
    """For two projections that share each panel, though their own encodings differ."""
    if isinstance(gate, str) or isinstance(up, str) or type(gate) is type(up) is QuantizedFormat:
        return WORDS
    for part in (gate, up):
        if part.bits == 8 if isinstance(part, CodedFormat) else part.column_order is not None:
            return WORDS
    if max(gate.bits, up.bits) <= 4:
        return _lookup(gate, up)
    group = math.gcd(gate.group_size, up.group_size, 128)
    return Encoding(Format.INT8, group, gate.has_offsets or up.has_offsets, name=_name(gate, up))


def _lookup(*pair: QuantizedFormat | CodedFormat) -> Encoding:
    levels = tuple(
        tuple(map(int, part.levels))
        if isinstance(part, CodedFormat)
        else tuple(range(-(1 << part.bits - 1), 1 << part.bits - 1))
        for part in pair
    )
    group, bits = math.gcd(*(part.group_size for part in pair), 32), max(p.bits for p in pair)
    is_wide = max(abs(level) for table in levels for level in table) > LARGEST_SMALL_LEVEL
    if bits <= 2 and group == 16 and not is_wide:
        format = Format.LOOKUP_2X16
    else:
        format = Format[f"{'WIDE_' * is_wide}LOOKUP_4X{group}"]
    has_offsets = any(part.has_offsets for part in pair)
    return Encoding(format, group, has_offsets, name=_name(*pair), levels=levels)


def _name(*pair: QuantizedFormat | CodedFormat) -> str:
    names = (part.name if isinstance(part, CodedFormat) else f"int{part.bits}" for part in pair)
    return "/".join(dict.fromkeys(names))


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
