"""Runs one piece of a model on any backend, and on the PyTorch reference.

A piece is `build(ops)`, which returns `layer(batch, x)`.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tokenmill.backends.batch import NONE, ForwardBatch
from tokenmill.backends.cpu.platform import CPU
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import Origin, Projection
from tokenmill.checkpoints.checkpoint import QuantizedMatrix, StoredTensor
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, StepLimits
from tokenmill.messages.adapter import Adapter, Delta

NUM_BLOCKS = 160
LIMITS = StepLimits(
    max_num_seqs=4,
    max_num_batched_tokens=700,
    max_logit_rows=700,
    max_model_len=NUM_BLOCKS // 4 * BLOCK_SIZE,
    num_groups=2,
    num_state_slots=8,
)
_names = itertools.count()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weights(*shape, seed=1):
    """Exact in every float format."""
    return normal(*shape, seed=seed).astype(ml_dtypes.bfloat16).astype(np.float16)


def stored(data):
    shape = (data.codes if isinstance(data, QuantizedMatrix) else data).shape
    return StoredTensor(f"tensor{next(_names)}", shape, 0, lambda: data)


def projection(data, *, bias=False, module=None):
    weight = stored(data)
    outputs, inputs = weight.shape
    return Projection(
        weight,
        stored(weights(outputs, seed=inputs)) if bias else None,
        Origin(module, range(outputs), range(inputs)) if module else None,
    )


def quantized(bits, group, offsets, outputs=37, inputs=384, seed=0):
    rng = np.random.default_rng(bits + 10 * seed)
    scales = (rng.uniform(-1, 1, (outputs, inputs // group)) * 1e-3).astype(np.float32)
    shifts = scales * -rng.uniform(0, 2**bits, scales.shape).astype(np.float32)
    codes = rng.integers(2**bits, size=(outputs, inputs), dtype=np.uint8)
    return QuantizedMatrix(bits, codes, scales, shifts if offsets else None)


def make_adapter(rank, *parts, seed=0):
    """Its deltas are about as large as `weights`."""
    deltas = {}
    for index, part in enumerate(parts):
        outputs, inputs = part.weight.shape
        down = normal(rank, inputs, seed=seed + 100 * index)
        up = normal(outputs, rank, seed=seed + 100 * index) / np.float32(rank**0.5)
        deltas[part.origin.module] = Delta(down, up)
    return Adapter(f"adapter{next(_names)}".encode(), deltas)


def make_batch(*spans, token_ids=None, token_types=None, slots=None, logit_rows=()):
    """Each span is (table, start, end), and `slots` has one for each span.

    The four tables scatter their blocks over the cache. The second group has the same tables, moved
    on by two.
    """
    positions = [p for _, start, end in spans for p in range(start, end)]
    lengths = [end - start for _, start, end in spans]
    tables = np.random.default_rng(0).permutation(NUM_BLOCKS).reshape(4, -1)
    lora_slots = np.repeat([NONE] * len(spans) if slots is None else slots, lengths)
    arrays = {
        "token_ids": [0] * len(positions) if token_ids is None else token_ids,
        "positions": positions,
        "token_types": [0] * len(positions) if token_types is None else token_types,
        "lora_slots": lora_slots,
        "span_offsets": [0, *itertools.accumulate(lengths)],
        "span_tables": [table for table, _, _ in spans],
        "block_tables": [tables, np.roll(tables, 2, axis=0)],
        "logit_rows": logit_rows,
        "logit_slots": lora_slots[list(logit_rows)],
    }
    return ForwardBatch(**{name: np.array(array, np.int32) for name, array in arrays.items()})


def tokens(count):
    return make_batch((0, 0, count))


def linear(make_layer):
    """The piece that is one linear layer."""

    def build(ops):
        layer = make_layer(ops)
        return lambda batch, x: layer(x, batch.lora_slots)

    return build


def error(actual, expected):
    """The relative RMS error."""
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def _load_reference(config, build, group):
    from tokenmill.backends.torch.backend import load_on_cpu

    return load_on_cpu(config, build, group)


@dataclass(frozen=True)
class Subject:
    """A backend under test. Each bound is on `error` for Gaussian data."""

    load: Callable = CPU.load
    """As `Platform.load`."""
    options: Mapping = field(default_factory=dict)
    """Fields of `BackendConfig`."""
    product_bound: float = 2.2e-4
    """For one matrix product, in the format that `options` gives the weights."""
    row_bound: float = 1e-6
    """For norms, sums and pooling."""
    attention_bound: float = 1e-4
    """A key on the edge between two numbers of the cache's type may round either way."""
    cache_dtype: str = "float16"

    def start(self, build, width=0, caches=(), *, group=None, **options):
        """A `Runner` of the piece, whose `x` is `hidden`."""
        return self._start(build, width, caches, group, options)[1]

    def reference(self, build, width=0, caches=(), **options):
        import torch

        subject = Subject(_load_reference, {"dtype": "float32"})
        backend, runner = subject._start(build, width, caches, None, options)
        backend.ops.allocate_caches(caches, NUM_BLOCKS, getattr(torch, self.cache_dtype))
        return runner

    def compare(self, build, batch, x=None, *, bound):
        width = 0 if x is None else x.shape[1]
        actual = self.start(build, width).forward(batch, x)
        assert error(actual, self.reference(build, width).forward(batch, x)) < bound

    def _start(self, build, width, caches, group, options):
        defaults = {"dtype": "auto", "quantization": None, "num_threads": 2}
        backend = self.load(
            BackendConfig(**{**defaults, **self.options, **options}),
            lambda ops: SimpleNamespace(caches=caches, input_width=width, forward=build(ops)),
            group or Alone(),
        )
        return backend, backend.start(LIMITS, NUM_BLOCKS)


NATIVE_CACHES = {
    "float16": Subject(options={"kv_cache_dtype": "float16"}),
    "int16": Subject(
        options={"kv_cache_dtype": "int16"}, attention_bound=3.3e-4, cache_dtype="float32"
    ),
    "int8": Subject(
        options={"kv_cache_dtype": "int8"}, attention_bound=1.7e-2, cache_dtype="float32"
    ),
}
"""The integer caches are held against one that does not round. Each bound is what the steps of the
codes predict, with half as much again to spare. A step is a 5,800th or a 127th of a head's largest
number, which is about 2.6 deviations, and a key's error reaches the output 1.5 times as large."""

NATIVE_FORMATS = {
    "float32": Subject(options={"dtype": "float32"}, product_bound=2e-6),
    "float16": Subject(options={"dtype": "float16"}, product_bound=2e-6),
    "bfloat16": Subject(options={"dtype": "bfloat16"}, product_bound=2e-6),
    "auto": Subject(product_bound=2.2e-4),
    "int8": Subject(options={"quantization": "int8"}, product_bound=1.2e-2),
    "int4": Subject(options={"quantization": "int4"}, product_bound=1.1e-1),
}
"""Each bound is what the format's step size predicts, with half as much again to spare; the float
formats leave only the order of summation."""
