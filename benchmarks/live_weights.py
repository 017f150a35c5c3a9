"""What an update of the weights costs beside a load, and how much memory sleep gives back.

    python -m benchmarks.live_weights [MODEL] [--quantization int8] [--rounds 7]

A load is timed only while it reads and packs the weights. An update is timed as its caller sees it.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

from tokenmill import LLM, SamplingParams
from tokenmill.backends.weights import WeightTable

_PROMPT_TOKENS = 1024


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _resident_mib() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def _load(args: argparse.Namespace) -> tuple[LLM, float, float]:
    """The model, and the seconds and the MiB that reading and packing its weights took."""
    fill, costs = WeightTable.fill, []

    def timed(table: WeightTable[object]) -> None:
        before = _resident_mib()
        costs.append((_seconds(lambda: fill(table)), _resident_mib() - before))

    with mock.patch.object(WeightTable, "fill", timed):
        llm = LLM(args.model, quantization=args.quantization, enable_sleep_mode=True, device="cpu")
    return llm, *costs[0]


def _sleep(args: argparse.Namespace) -> None:
    llm, _, weights = _load(args)
    with llm:
        before, rng = _resident_mib(), np.random.default_rng(0)
        prompts = rng.integers(llm.model_config.vocab_size, size=(args.prompts, _PROMPT_TOKENS))
        llm.generate(prompts.tolist(), SamplingParams(max_tokens=1), use_tqdm=False)
        cache = (awake := _resident_mib()) - before
        seconds = _seconds(lambda: llm.sleep(2))
        freed = awake - _resident_mib()
    print(
        f"Sleep at level 2 took {seconds:.2f} s, and gave back {freed:,.0f} MiB: "
        f"{freed / (weights + cache):.1%} of {weights:,.0f} MiB of weights and {cache:,.0f} MiB of "
        "cache and buffers (goal: 90%)"
    )


def _updates(args: argparse.Namespace) -> None:
    llm, *_ = _load(args)
    arrays = {name: np.array(tensor.read()) for name, tensor in llm.checkpoint.tensors.items()}

    def load() -> float:
        other, seconds, _ = _load(args)
        other.close()
        return seconds

    def after_sleep() -> float:
        llm.sleep(2)
        llm.wake_up()
        return _seconds(lambda: llm.update_weights(arrays))

    cases: dict[str, Callable[[], float]] = {
        "A load's reading and packing": load,
        "An update from tensors": lambda: _seconds(lambda: llm.update_weights(arrays)),
        "An update from a checkpoint": lambda: _seconds(lambda: llm.update_weights(args.model)),
        "From tensors, after level 2": after_sleep,
    }
    with llm:
        rounds = [[case() for case in cases.values()] for _ in range(args.rounds)]
    for index, name in enumerate(cases):
        seconds = statistics.median(each[index] for each in rounds)
        ratios = [each[index] / each[0] for each in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:30} {seconds:6.3f} s  {statistics.median(ratios):.2f} of a load ({spread})")
    print("Goal: at most 1.2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prompts", type=int, default=4, help="that fill the cache before sleep")
    args = parser.parse_args()
    _sleep(args)
    _updates(args)


if __name__ == "__main__":
    main()
