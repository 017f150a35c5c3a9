"""The CUDA backend in each number format, as a subject of the op tests, and a model for it."""

import json

import pytest
import torch
from safetensors.numpy import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.fake_gpu import INTERPRETED
from tests.support.models import TINY_LLAMA, llama_tensors
from tests.support.ops import Subject
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.checkpoints.dummy import byte_tokenizer

_ROUNDING = {"float32": 1e-6, "float16": 2.1e-4, "bfloat16": 1.7e-3}
"""The relative RMS error of rounding once. In float32 it is that of summing."""

exhaustive = pytest.mark.slow if INTERPRETED else pytest.mark.gpu
"""For what takes the interpreter too long to be in `make test`."""


class _OnTheSameGrid(Subject):
    """The reference gets the same rounded weights and inputs, whose error would hide a kernel's."""

    def reference(self, build, *rest, **options):
        dtype = getattr(torch, self.options["dtype"])

        def rounding(ops):
            layer = build(ops)
            return lambda batch, x: layer(batch, None if x is None else x.to(dtype).float())

        quantization = self.options["quantization"]
        return super().reference(rounding, *rest, quantization=quantization, **options)


def subject(dtype, quantization=None, **options):
    """Outputs and the values on the way to them are rounded, which the bounds allow for."""
    unit = _ROUNDING[dtype]
    return _OnTheSameGrid(
        CUDA.load,
        {"dtype": dtype, "quantization": quantization, "enforce_eager": True, **options},
        product_bound=2.5 * unit,
        row_bound=3 * unit,
        attention_bound=5 * unit,
        cache_dtype=dtype,
    )


def left_unwritten(right):
    """A new tensor that gets the memory of an earlier, right result, as a GPU's allocator does."""

    class Recycling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return right.clone() if "empty" in op.name() else op(*args, **kwargs or {})

    with Recycling():
        return right.new_empty(right.shape)


def write_model(folder):
    """A small Llama that needs no network, and no package beyond the offline engine's."""
    config = TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 96}
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer(config).tokenizer.save(str(folder / "tokenizer.json"))
    save_file(llama_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return str(folder)
