"""How a step is cut up for a large pool, on any machine: `python -m benchmarks.scaling`.

Three layers of dummy weights run on one thread, with every job cut as for `threads`, and each chunk
is timed. The rest is calculated: the middle layer stands for all but the first and the last, each
chunk goes to the thread that is free first, and a job of several chunks pays for a barrier. That
leaves out memory bandwidth and the time between jobs, so a speed-up here is an upper bound.
"""

import heapq
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cyclopts
import numpy as np

from tokenmill.backends.batch import NONE, ForwardBatch, Ints, SamplingBatch
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.group import Alone
from tokenmill.backends.programs import TEXT
from tokenmill.config.choices import Quantization
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, Shard, StepLimits
from tokenmill.models.registry import describe_model, open_supported

TIMED_LAYERS = 3


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    inner: int
    heads: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0

    def config(self) -> dict[str, object]:
        return {
            "architectures": ["MixtralForCausalLM" if self.experts else "LlamaForCausalLM"],
            "num_hidden_layers": TIMED_LAYERS,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": 8,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
        }


MODELS = {
    "1B": Model(16, 2048, 8192, 32, 128_256),
    "8B": Model(32, 4096, 14336, 32, 128_256),
    "1B-experts": Model(24, 1024, 512, 16, 49_155, experts=32, top_k=8),
    "8B-experts": Model(24, 2048, 1792, 32, 65_536, experts=32, top_k=4),
}
STEPS = {  # Sequences, the new tokens of each, and its context.
    "1 sequence, context 128": (1, 1, 128),
    "1 sequence, context 4096": (1, 1, 4096),
    "32 sequences, context 128": (32, 1, 128),
    "32 sequences, context 4096": (32, 1, 4096),
    "prompt of 512": (1, 512, 0),
}


@dataclass
class Job:
    source: str
    seconds: list[float]
    """Of each chunk."""
    repeats: int = 1

    def duration(self, threads: int, barrier: float) -> float:
        free_at = [0.0] * threads
        for chunk in self.seconds:
            heapq.heapreplace(free_at, free_at[0] + chunk)
        return max(free_at) + barrier * (len(self.seconds) > 1)


def make_batch(sequences: int, tokens: int, context: int) -> ForwardBatch[Ints]:
    count, blocks = sequences * tokens, (context + tokens) // BLOCK_SIZE + 1
    offsets = np.arange(sequences + 1, dtype=np.int32) * tokens
    return ForwardBatch(
        token_ids=np.arange(count, dtype=np.int32),
        positions=context + np.arange(count, dtype=np.int32) % tokens,
        token_types=np.zeros(count, np.int32),
        lora_slots=np.full(count, NONE, np.int32),
        span_offsets=offsets,
        span_tables=np.arange(sequences, dtype=np.int32),
        block_tables=np.arange(sequences * blocks, dtype=np.int32).reshape(1, sequences, blocks),
        logit_rows=offsets[1:] - 1,
        logit_slots=np.full(sequences, NONE, np.int32),
    )


def plain_sampling(rows: int) -> SamplingBatch:
    none, ones = np.full(rows, NONE, np.int32), np.ones(rows, np.float32)
    return SamplingBatch(
        targets=none,
        num_top=none,
        noise_keys=np.arange(rows, dtype=np.uint64),
        temperatures=ones,
        min_ps=np.zeros(rows, np.float32),
        top_ks=np.zeros(rows, np.int32),
        top_ps=ones,
        edit_offsets=np.zeros(rows + 1, np.int32),
        edit_tokens=np.zeros(0, np.int32),
        edit_values=np.zeros((0, 2), np.float32),
        mask_rows=none,
        masks=np.zeros((0, 0), np.uint32),
    )


def repeat_middle_layer(jobs: list[Job], layers: int) -> None:
    """A layer is the longest stretch of jobs that comes twice in a row."""
    sources = [job.source for job in jobs]
    for length in range(len(jobs) // TIMED_LAYERS, 0, -1):
        for start in range(length, len(jobs) - length + 1):
            if sources[start - length : start] == sources[start : start + length]:
                for job in jobs[start : start + length]:
                    job.repeats += layers - TIMED_LAYERS
                return
    raise RuntimeError("no stretch of jobs repeats")


def time_steps(model: Model, config: BackendConfig, rounds: int) -> dict[str, list[Job]]:
    """A chunk's time is its least in any round."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config()))
        spec = describe_model(open_supported(folder, None, "dummy"), "generate")
    backend = CpuBackend(config, lambda ops: spec.build(ops, Shard()), Alone())
    batches = {name: make_batch(*step) for name, step in STEPS.items()}
    blocks = max(batch.block_tables.size for batch in batches.values())
    runner = backend.start(StepLimits(32, 512, 32, 8192, 1), blocks)

    def time_step(batch: ForwardBatch[Ints]) -> list[Job]:
        sampling = plain_sampling(len(batch.logit_rows))
        runs = [
            backend.device.time_jobs(lambda: runner.launch(TEXT, batch, sampling))
            for _ in range(rounds)
        ]
        jobs = []
        for timings in zip(*runs, strict=True):
            file, line, _ = timings[0]
            least = np.min([seconds for _, _, seconds in timings], axis=0)
            jobs.append(Job(f"{Path(file).name}:{line}", least.tolist()))
        repeat_middle_layer(jobs, model.layers)
        return jobs

    return {name: time_step(batch) for name, batch in batches.items()}


def main(
    models: tuple[str, ...] = tuple(MODELS),
    *,
    threads: int = 64,
    quantization: Quantization | None = "int8",
    barrier_us: float = 2,
    rounds: int = 3,
    each_job: bool = False,
) -> None:
    """`barrier_us` is an assumption. `each_job` also lists the jobs of a layer and of the head."""
    if unknown := set(models) - set(MODELS):
        raise SystemExit(f"unknown shapes {sorted(unknown)}; choose from {', '.join(MODELS)}")
    config, barrier = BackendConfig("auto", quantization, threads), barrier_us / 1e6
    for name in models:
        for step, jobs in time_steps(MODELS[name], config, rounds).items():
            work = sum(job.repeats * sum(job.seconds) for job in jobs)
            total = sum(job.repeats * job.duration(threads, barrier) for job in jobs)
            barriers = sum(job.repeats for job in jobs if len(job.seconds) > 1)
            print(f"{name}, {step}: {barriers} barriers, calculated speed-up {work / total:.0f}")
            layer = [job for job in jobs if job.repeats > 1]
            for job in (layer + jobs[jobs.index(layer[-1]) + len(layer) + 1 :]) * each_job:
                duration = job.duration(threads, barrier)
                print(
                    f"  {job.source:20}{job.repeats:3} x {len(job.seconds):5} chunks,"
                    f"{job.repeats * duration / total:6.1%} of the step,"
                    f"{sum(job.seconds) / duration:5.1f} threads busy"
                )


if __name__ == "__main__":
    cyclopts.run(main)
