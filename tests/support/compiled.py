"""A model on the torch backend twice, eager and compiled, and steps on which the two must agree."""

import contextlib
import dataclasses

import numpy as np
import torch
from transformers import AutoModel

from tests.support.families import ENCODER_CONFIGS, random_network, save, write_family
from tests.support.ops import make_batch, normal
from tokenmill.backends.batch import NONE, ForwardBatch
from tokenmill.backends.group import Alone
from tokenmill.backends.programs import TEXT, programs_of
from tokenmill.backends.torch.backend import Device, TorchBackend, TorchRunner
from tokenmill.backends.torch.compilation.model import CompiledProgram
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.compilation import CompilationConfig, plan_compilation
from tokenmill.config.sections import AdapterLimits, BackendConfig, Shard
from tokenmill.messages.adapter import Adapter, Delta
from tokenmill.models.registry import describe_model

MAX_TOKENS = 48
STEPS = [
    ([(0, 0, 30), (1, 0, 5), (2, 0, 13)], [29, 34, 47]),
    ([(0, 30, 31)], [0]),
    ([(3, 0, 1)], []),
    ([(1, 5, 6), (3, 1, 2)], [0, 1]),
    ([(3, 2, 9)], []),
    ([(0, 31, 32), (1, 6, 8), (2, 13, 14), (3, 9, 10)], [0, 1, 2, 3, 4]),
    ([(2, 14, 17)], [2]),
]
"""(spans, logit rows): the largest step, and every small count of tokens, spans and rows."""


def describe(folder, case):
    if case in ENCODER_CONFIGS:
        save(random_network(ENCODER_CONFIGS[case], AutoModel), folder)
    else:
        write_family(folder, case)
    return describe_model(open_checkpoint(str(folder)), "auto")


class Pair:
    def __init__(self, spec, *, graphs=None, device="cpu", shard=None, backend=(), **config):
        """`backend` holds fields of `BackendConfig`, and `config` those of `CompilationConfig`."""
        self._spec = spec
        options = {"dtype": "float32", "quantization": None, "num_threads": 1, **dict(backend)}
        place = Device(torch.device(device), torch.float32, Kernels(), lambda: 0)
        self.runners = []
        for chosen, pool in (({"mode": 0}, None), (config, graphs)):
            loaded = TorchBackend(
                place,
                BackendConfig(**options),
                lambda ops: spec.build(ops, shard or Shard()),
                Alone(),
            )
            plan = plan_compilation(
                CompilationConfig(**chosen),
                enforce_eager=False,
                max_tokens=MAX_TOKENS,
                max_seqs=4,
                has_graphs=pool is not None,
            )
            self._groups = loaded.ops.num_groups
            self._inputs = programs_of(loaded.model)[TEXT].inputs
            loaded.ops.allocate_caches(loaded.model.caches, self._groups * 12)
            text = CompiledProgram(programs_of(loaded.model)[TEXT], plan, loaded.ops, pool)
            self.runners.append(TorchRunner({TEXT: text}, loaded.ops, contextlib.nullcontext))
        self._adapted = "adapters" in options

    def check(self):
        """An adapter is loaded only now, after compiling and capturing."""
        for runner in self.runners if self._adapted else ():
            runner.load_adapter(1, self._adapter())
        tables = np.arange(self._groups * 12, dtype=np.int32).reshape(-1, 4, 3)
        for step, (spans, rows) in enumerate(STEPS):
            if self._spec.cache_rules.whole_prompts:
                spans = [(table, 0, end - start) for table, start, end in spans]
            count = sum(end - start for _, start, end in spans)
            ids = np.random.default_rng(step).integers(4, 300, count)
            slots = [NONE if table % 2 else 1 for table, _, _ in spans] if self._adapted else None
            batch = make_batch(*spans, token_ids=ids, slots=slots, logit_rows=rows)
            batch = dataclasses.replace(batch, block_tables=tables)
            floats = {i.name: normal(count, i.width) for i in self._inputs if i.width}
            batch = ForwardBatch(**batch.arrays, **floats)
            expected, actual = (runner.forward(batch) for runner in self.runners)
            np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False, strict=True)

    def _adapter(self):
        modules = self._spec.linear_modules.items()
        deltas = {name: Delta(normal(3, i) / 20, normal(o, 3) / 2) for name, (o, i) in modules}
        return Adapter(b"", deltas)


ADAPTED = {"adapters": AdapterLimits(num_slots=2, max_rank=4)}
