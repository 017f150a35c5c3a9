"""What a step of a few tokens of one sequence costs, as when drafts are verified.

`python -m benchmarks.short_spans MODEL`
"""

import functools
import statistics

import cyclopts
import numpy as np

from benchmarks.turns import seconds
from tokenmill.backends.batch import NONE, ForwardBatch, Ints
from tokenmill.backends.cpu.platform import CPU
from tokenmill.backends.group import Alone
from tokenmill.config.choices import Quantization
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, Shard, StepLimits
from tokenmill.models.registry import describe_model, open_supported


def main(
    model: str,
    *,
    quantization: Quantization | None = None,
    lengths: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8),
    context: int = 256,
    rounds: int = 9,
) -> None:
    """Times forward passes with logits for every token. The lengths take turns."""
    spec = describe_model(open_supported(model, None, "auto"), "generate")
    config = BackendConfig("auto", quantization, Machine().num_threads())
    backend = CPU.load(config, lambda ops: spec.build(ops, Shard()), Alone())
    groups, longest = len(spec.cache_rules.windows), max(lengths)
    tables = np.arange(groups * ((context + longest) // BLOCK_SIZE + 1)).reshape(groups, 1, -1)
    runner = backend.start(StepLimits(1, longest, longest, context + longest, groups), tables.size)
    # The time of attention does not depend on what the context holds, but its pages must exist.
    runner.write_blocks(range(tables.size), np.zeros((tables.size, backend.block_bytes), np.uint8))

    def step(length: int) -> ForwardBatch[Ints]:
        rows, no_slots = np.arange(length, dtype=np.int32), np.full(length, NONE, np.int32)
        return ForwardBatch(
            token_ids=np.random.default_rng(0).integers(
                spec.vocab_size, size=length, dtype=np.int32
            ),
            positions=context + rows,
            token_types=np.zeros(length, np.int32),
            lora_slots=no_slots,
            span_offsets=np.array([0, length], np.int32),
            span_tables=np.zeros(1, np.int32),
            block_tables=tables.astype(np.int32),
            logit_rows=rows,
            logit_slots=no_slots,
        )

    steps = [functools.partial(runner.forward, step(length)) for length in lengths]
    times = [[seconds(run) for run in steps] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    for length, median in zip(lengths, medians, strict=True):
        print(f"{length:3} tokens {1000 * median:8.1f} ms {median / medians[0]:6.2f}x")


if __name__ == "__main__":
    cyclopts.run(main)
