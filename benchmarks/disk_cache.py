"""Time to the first token of a long prompt after a restart, without and with the disk connector.

`python benchmarks/disk_cache.py [MODEL] [TOKENS]`. Every figure comes from a new process.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tokenmill import LLM, KVTransferConfig, SamplingParams

ROUNDS = 3


def first_token(model: str, length: int, folder: str | None) -> tuple[float, object]:
    """The seconds that it took, and the token with its exact score."""
    connector = None
    if folder:
        connector = KVTransferConfig(
            kv_connector="disk", kv_connector_extra_config={"path": folder}
        )
    with LLM(model, kv_transfer_config=connector) as llm:
        prompt: list[int] = np.random.default_rng(0).integers(100, 30_000, length).tolist()
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        start = time.perf_counter()
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        seconds = time.perf_counter() - start
    return seconds, (list(output.outputs[0].token_ids), output.outputs[0].cumulative_logprob)


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tokens: str = "4000") -> None:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        computed, expected = pool.submit(first_token, model, int(tokens), None).result()
        print(f"no connector: {computed:.3f} s")

        def run() -> float:
            seconds, result = pool.submit(first_token, model, int(tokens), folder).result()
            if result != expected:
                sys.exit(f"The bits differ: {result} instead of {expected}")
            return seconds

        saving = run()
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.kv"))
        print(f"computing and saving {size / 1e6:.0f} MB: {saving:.3f} s")
        for source in ("the page cache", "the device"):
            times = []
            for _ in range(ROUNDS):
                if source == "the device":
                    drop_from_page_cache(folder)
                times.append(run())
            median = statistics.median(times)
            print(
                f"loading from {source}: {median:.3f} s ({min(times):.3f} to {max(times):.3f}), "
                f"{computed / median:.0f} times sooner"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
