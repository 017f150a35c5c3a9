"""A GPU of CPU tensors and Triton's interpreter, with the ways in which a real one goes wrong."""

import contextlib
import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tests.support.fp8 import hopper_dot
from tests.support.ptx import fma, inline_asm, to_e4m3
from tokenmill.backends.torch.cuda.gpu import Memory, Specs

SPECS = {
    80: Specs(80, 108, 163 << 10),
    89: Specs(89, 142, 99 << 10),
    90: Specs(90, 132, 227 << 10),
}
"""Of an A100, an L40S and an H100."""
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_HELD_AS_BITS = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}


def tune_interpreter():
    """Make it several times faster, and have it round bfloat16, FP8 and products as a GPU does."""
    builder, patch_language, seen = interpreter.InterpreterBuilder, interpreter._patch_lang, set()
    convert, scope = interpreter._convert_float, SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch_language(function)
        return scope

    def dot(self, left, right, total, *_):
        """In float32, BLAS would round a row by its place in the tile, as tensor cores do not."""
        a, b = (x.data.view(_HELD_AS_BITS.get(x.dtype.scalar, x.data.dtype)) for x in (left, right))
        if left.dtype.scalar == tl.float8e4nv:
            return interpreter.TensorHandle(hopper_dot(a, b, total.data), tl.float32)
        a, b, total = a.astype(np.float64), b.astype(np.float64), total.data
        for k in range(0, a.shape[-1], 16):  # They round after each instruction, whatever the tile.
            total = (a[..., k : k + 16] @ b[..., k : k + 16, :] + total).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    def integer_to_float(self, source, target):
        """Triton's own would take the integer for the bits of a bfloat16."""
        return self.cast_impl(self.cast_impl(source, tl.float32), target)

    def convert_to_nearest(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return data.astype(ml_dtypes.bfloat16).view(np.uint16)
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.view(ml_dtypes.bfloat16).astype(np.float32)
        if (source, target) == (tl.float32, tl.float8e4nv):
            # The worst case: for sm_89, Triton 3.6 first truncates to the digits of float16.
            return to_e4m3((data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32))
        return convert(data, source, target, rounding)

    interpreter._patch_lang, interpreter._convert_float = patch_once, convert_to_nearest
    builder.create_dot, builder.create_inline_asm, builder.create_fma = dot, inline_asm, fma
    builder.create_si_to_fp = integer_to_float
    # These checks of overflow report nothing outside debug mode.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)


class NoHostReads(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _HOST_READS:
            assert self._gpu.is_pinned(args[0]), f"{function.__name__} waits for the device"
        return function(*args, **(kwargs or {}))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            self.work.append(lambda: op(*args, **kwargs))
            self.launches.append(op.name())
            return args[0]
        result = op(*args, **kwargs)
        given = set(map(_address, _tensors([args, kwargs])))

        def compute():
            for kept, fresh in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                kept.copy_(fresh)

        if "empty" in op.name():
            self.work.append(lambda: _spoil(result))
        elif not given.intersection(map(_address, _tensors(result))):  # a view is no work
            self.work.append(compute)
            self.launches.append(op.name())
        return result


class RecordingPool:
    """A capture changes no tensor and notes each launch with its arguments. A replay repeats them.

    So, as on a GPU, no Python of the model runs again, and new memory holds garbage.
    """

    def __init__(self, gpu):
        self._gpu = gpu
        self.captures = 0
        self.replays = 0
        self.launches = []
        """Of the latest capture: the name of each kernel, and of each PyTorch op that has one."""

    def capture(self, run):
        recorder, launch = _Recorder(), interpreter.InterpretedFunction.run

        def note(*args, **kwargs):
            recorder.work.append(lambda: launch(*args, **kwargs))
            recorder.launches.append(args[0].fn.__name__)

        with (
            mock.patch.object(interpreter.InterpretedFunction, "run", note),
            NoHostReads(self._gpu),
            recorder,
        ):
            result = run()
        self.captures += 1
        self.launches = recorder.launches

        def replay():
            self.replays += 1
            for step in recorder.work:
                step()

        return replay, result


class FakeGpu:
    """Results reach the host only when it waits, and an upload's source must stay until then."""

    place = torch.device("cpu")
    name = "a fake GPU"
    specs = SPECS[90]._replace(multiprocessors=4)
    """Each program takes the interpreter milliseconds, so the fake is a small GPU."""

    def __init__(self, pool=None):
        self.pool = pool or RecordingPool(self)
        self.free = self.total = 8 << 30
        self.step_bytes = 1 << 20
        self.copies = []
        """For each, what happens when the host waits for it."""
        self.num_finished = 0
        self._pinned = {}

    def current(self):
        return contextlib.nullcontext()

    def pinned(self, count):
        tensor = torch.full([count], 0x7FFFFFFF, dtype=torch.int32)
        self._pinned[_address(tensor)] = tensor
        return tensor

    def is_pinned(self, tensor):
        return _address(tensor) in self._pinned

    def copy(self, target, source):
        snapshot = source.clone()

        def check():
            assert torch.equal(source, snapshot), "pinned memory changed while it was being copied"

        if self.is_pinned(target):
            self.copies.append(lambda: target.copy_(snapshot))
        else:
            assert self.is_pinned(source)
            target.copy_(source)
            self.copies.append(check)

    def mark(self):
        count = len(self.copies)

        def wait():
            with torch.inference_mode():
                for finish in self.copies[self.num_finished : count]:
                    finish()
            self.num_finished = max(self.num_finished, count)

        return wait

    def graph_pool(self):
        return self.pool

    def memory(self):
        return Memory(self.free, self.total)

    def peak(self, work):
        work()
        return self.step_bytes

    def time(self, work):
        self.pool.capture(work)
        return 1e-5
