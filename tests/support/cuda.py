"""The CUDA backend in each number format, as a subject of the op tests, and a model for it."""

import json

import pytest
from safetensors.numpy import save_file

from tests.support.fake_gpu import INTERPRETED
from tests.support.models import TINY_LLAMA, llama_tensors
from tests.support.ops import Subject
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.checkpoints.dummy import byte_tokenizer

_ROUNDING = {"float32": 1e-6, "float16": 2.1e-4, "bfloat16": 1.7e-3}
"""The relative RMS error of rounding once. In float32 it is that of summing."""
_GRIDS = {None: 0, "int8": 1.2e-2, "int4": 1.1e-1}

exhaustive = pytest.mark.slow if INTERPRETED else pytest.mark.gpu
"""For what takes the interpreter too long to be in `make test`."""


def subject(dtype, quantization=None, **options):
    """Inputs, outputs and what lies between are each rounded, which the bounds allow for."""
    unit = _ROUNDING[dtype]
    return Subject(
        CUDA.load,
        {"dtype": dtype, "quantization": quantization, "enforce_eager": True, **options},
        product_bound=max(2.5 * unit, _GRIDS[quantization]),
        row_bound=3 * unit,
        attention_bound=5 * unit,
        cache_dtype=dtype,
    )


def write_model(folder):
    """A small Llama that needs no network, and no package beyond the offline engine's."""
    config = TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 96}
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer(config).tokenizer.save(str(folder / "tokenizer.json"))
    save_file(llama_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return str(folder)
