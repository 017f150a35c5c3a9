"""One engine in a process of its own: `python -m benchmarks.measure JOB.json RESULT.json`."""

import json
import re
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import assert_never

from benchmarks.engines import Runner
from benchmarks.engines.slots import SlotRunner
from benchmarks.job import Batch, Job, Result


def start(job: Job) -> Runner:
    match job.engine:
        case "tokenmill":
            from benchmarks.engines.tokenmill import TokenmillRunner

            return TokenmillRunner(job)
        case "llama.cpp-split" | "llama.cpp-unified":
            from benchmarks.engines.llamacpp import LlamaCppSlots

            return SlotRunner(LlamaCppSlots(job))
        case "ik_llama.cpp-split" | "ik_llama.cpp-unified":
            from benchmarks.engines.ik_llamacpp import IkLlamaCppSlots

            return SlotRunner(IkLlamaCppSlots(job))
        case "openvino":
            from benchmarks.engines.openvino import OpenVinoRunner

            return OpenVinoRunner(job)
        case _:
            assert_never(job.engine)


def peak_bytes() -> int:
    """The most resident memory so far, mapped files included."""
    if sys.platform == "linux":  # There, getrusage starts from the parent's peak.
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kib)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(job: Job) -> Result:
    runner = start(job)
    runner.generate(Batch("launch", [list(range(300, 308))], [1]))
    first_token_at = time.monotonic()
    count = min(len(job.batches[0].prompts), 2)
    prompts = [list(range(first, first + 64)) for first in range(400, 400 + count)]
    runner.generate(Batch("warm-up", prompts, [4] * count))

    rates, prompt_tokens = {}, {}
    for batch in job.batches:
        began, before = time.perf_counter(), runner.prompt_tokens
        batch.play(runner.generate)
        rates[batch.name] = batch.counted_tokens / (time.perf_counter() - began)
        prompt_tokens[batch.name] = runner.prompt_tokens - before
    return Result(runner.version, first_token_at, peak_bytes(), rates, prompt_tokens)


if __name__ == "__main__":
    job_file, result_file = map(Path, sys.argv[1:])
    result_file.write_text(json.dumps(asdict(measure(Job.from_json(job_file.read_text())))))
