"""Random weights and a stand-in tokenizer, for benchmarks that have only a config."""

import math
import zlib
from collections.abc import Callable
from functools import cache, partial

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    Reader,
    StoredTensor,
    TextAssets,
    float_format,
)
from tokenmill.checkpoints.quantized.methods import declared_quantization
from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError

_PERIOD = 1_000_003
"""Tensors repeat one stretch of noise. Its length is prime, so their rows do not repeat."""
_MOST_SHARED_PERIODS = 9
"""Up to this long, as the runs that a GPU loads are, a tensor is a view of the noise."""
_DEVIATION = 0.02
_MOST_TOKENS = 1 << 20
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def inventor(model: str, config: JsonObject) -> Callable[[str, tuple[int, ...]], StoredTensor]:
    """Tensors have the config's type and depend only on name and shape, so all ranks agree."""
    if declared_quantization(config):
        raise CheckpointError(
            f"{model} has a quantization_config, but load_format='dummy' makes only floats. Use "
            "the original model's config with quantization='int8', 'int4' or, on a GPU, 'fp8'."
        )
    declared = config.get("dtype") or config.get("torch_dtype")
    dtype = np.dtype(declared if declared in ("float16", "float32") else ml_dtypes.bfloat16)
    return lambda name, shape: _tensor(name, shape, dtype, zlib.crc32(name.encode()))


def _tensor(
    name: str, shape: tuple[int, ...], dtype: np.dtype[np.generic], start: int
) -> StoredTensor:
    def narrow(rows: range) -> StoredTensor:
        row = shape[1:][-1:]
        return _tensor(name, (len(rows), *row), dtype, start + rows.start * math.prod(row))

    scales = len(shape) == 1 and name.endswith("weight")
    read = partial(np.ones, shape, dtype) if scales else partial(_fill, shape, dtype, start)
    reader = Reader(read, partial(float_format, dtype))
    return StoredTensor(name, shape, math.prod(shape) * dtype.itemsize, reader, narrow)


def _fill(shape: tuple[int, ...], dtype: np.dtype[np.generic], start: int) -> FloatArray:
    size, start = math.prod(shape), start % _PERIOD
    if size <= _MOST_SHARED_PERIODS * _PERIOD:
        periods = 1 if size <= _PERIOD else _MOST_SHARED_PERIODS
        return _noise(dtype, 1 + periods)[start : start + size].reshape(shape)
    values, noise = np.empty(size, dtype), _noise(dtype, 2)[start:]
    for offset in range(0, len(values), _PERIOD):
        stretch = values[offset : offset + _PERIOD]
        stretch[:] = noise[: len(stretch)]
    return values.reshape(shape)


@cache
def _noise(dtype: np.dtype[np.generic], periods: int) -> NDArray[np.generic]:
    period = np.random.default_rng(0).standard_normal(_PERIOD, np.float32) * _DEVIATION
    noise = np.tile(period.astype(dtype), periods)
    noise.flags.writeable = False
    return noise


def byte_tokenizer(config: JsonObject) -> TextAssets:
    """Encodes a token per byte, and decodes each further id as a space and its number."""
    section = config.get("text_config")
    size = (section if isinstance(section, dict) else config).get("vocab_size")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    extra = range(len(alphabet), min(size, _MOST_TOKENS) if isinstance(size, int) else 0)
    tokens = [*alphabet, *(f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}{id}" for id in extra)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return TextAssets(tokenizer, {}, {"default": _TEMPLATE})
