"""Runs one piece of a model on the native backend and on the PyTorch reference."""

import itertools

import numpy as np
import torch

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.backend import CpuBackend, reserve_cache
from tokenmill.backends.cpu.program import Instruction, Value
from tokenmill.backends.cpu.recorder import BATCH
from tokenmill.backends.torch.backend import as_tensors
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.checkpoints.checkpoint import QuantizedMatrix, StoredTensor
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, StepLimits

NUM_BLOCKS = 160
LIMITS = StepLimits(max_num_seqs=8, max_num_batched_tokens=700, max_logit_rows=700)
_names = itertools.count()


def stored(data):
    shape = (data.codes if isinstance(data, QuantizedMatrix) else data).shape
    return StoredTensor(f"tensor{next(_names)}", shape, 0, lambda: data)


def make_batch(*spans, token_ids=None, logit_rows=()):
    """Each span is (table, start, end). The four tables scatter their blocks over the cache."""
    positions = [p for _, start, end in spans for p in range(start, end)]
    tables = np.random.default_rng(0).permutation(NUM_BLOCKS).reshape(4, -1)
    arrays = (
        [0] * len(positions) if token_ids is None else token_ids,
        positions,
        [0, *itertools.accumulate(end - start for _, start, end in spans)],
        [table for table, _, _ in spans],
        tables,
        logit_rows,
    )
    return ForwardBatch(*(np.array(array, np.int32) for array in arrays))


def _as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Reference:
    """`build(ops)` returns `layer(batch, *inputs)`. Calls share a cache if `spec` is given."""

    def __init__(self, build, spec=None):
        ops = TorchOps(torch.float32)
        self._layer = build(ops)
        if spec:
            shape = (2, NUM_BLOCKS * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim)
            ops.caches.append(torch.zeros(shape, dtype=torch.float16))

    def __call__(self, batch, *inputs):
        outputs = self._layer(as_tensors(batch), *map(torch.from_numpy, inputs))
        return [output.numpy() for output in _as_tuple(outputs)]


class Native:
    """The same on the kernels that TOKENMILL_CPU_ISA selects."""

    def __init__(self, build, widths, spec=None, *, dtype="auto", quantization=None, threads=2):
        backend = CpuBackend(BackendConfig(dtype, quantization, threads))
        program = backend.ops.program
        self._inputs = [Value(width) for width in widths]
        program.instructions.append(Instruction([], self._inputs, lambda tape, at: None))
        self._outputs = _as_tuple(build(backend.ops)(BATCH, *self._inputs))
        if spec:
            backend.ops.caches.append(reserve_cache(spec, NUM_BLOCKS))
            backend.ops.caches[0][:] = 0x7E00  # NaN, so that reading an unwritten slot shows
        self._memory = program.plan(LIMITS)
        self.tape = _native.Tape(backend.device)
        self.buffers = program.emit(self.tape, self._memory)
        self.output = self.buffers[self._outputs[0]]

    def load(self, *inputs):
        for value, array in zip(self._inputs, inputs, strict=True):
            self._memory[value][: len(array)] = np.nan  # the padding must not be read either
            self._memory[value][: len(array), : value.width] = array

    def __call__(self, batch, *inputs):
        self.load(*inputs)
        self.tape.forward(batch)
        rows = {True: len(batch.token_ids), False: len(batch.logit_rows)}
        return [self._memory[v][: rows[v.per_token], : v.width].copy() for v in self._outputs]
