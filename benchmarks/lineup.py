"""Who runs a workload, and in which order."""

import statistics
from collections.abc import Sequence
from typing import get_args

from benchmarks.job import Batch, Engine, Product, product_of
from benchmarks.summary import Run

_CLEARLY_SLOWER = 1.2
"""Two cache modes that are closer than this both keep running."""


def contenders(names: Sequence[Product | Engine], batches: Sequence[Batch]) -> list[Engine]:
    """A product's name stands for each of its cache modes that could be its fastest."""
    modes: list[Engine] = ["tokenmill", "llama.cpp-split", "ik_llama.cpp-unified", "openvino"]
    if any(len(batch.prompts) > 1 for batch in batches):
        modes.append("llama.cpp-unified")
    # It gives up batching, which can pay only where attention is most of the work.
    if any(batch.follow_ups for batch in batches):
        modes.append("ik_llama.cpp-split")
    return [
        engine
        for engine in get_args(Engine)
        if engine in names or (engine in modes and product_of(engine) in names)
    ]


def next_turn(
    engines: Sequence[Engine], runs: Sequence[Run], repeat: int, drop_behind: float | None
) -> list[Engine]:
    """Those that `runs`, of one width and workload, have not ruled out. Each repeat has another
    first, since a machine's speed drifts.

    An engine is out if, on every batch, its other cache mode is clearly faster, or some peer is
    `drop_behind` times as fast.
    """

    def trails(engine: Engine, rivals: Sequence[Engine], factor: float) -> bool:
        def rate(who: Engine, batch: str) -> float:
            return statistics.median([run.rates[batch] for run in runs if run.engine == who])

        return all(
            any(rate(rival, batch) > factor * rate(engine, batch) for rival in rivals)
            for batch in runs[0].rates
        )

    def is_out(engine: Engine) -> bool:
        peers = [peer for peer in engines if peer != "tokenmill"]
        modes = [peer for peer in peers if product_of(peer) == product_of(engine)]
        return trails(engine, modes, _CLEARLY_SLOWER) or (
            engine in peers and drop_behind is not None and trails(engine, peers, drop_behind)
        )

    line = [engine for engine in engines if not (runs and is_out(engine))]
    first = repeat % len(line)
    return line[first:] + line[:first]
