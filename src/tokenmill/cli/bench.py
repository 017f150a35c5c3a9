"""`tokenmill bench`. The engine is imported only by the commands that run one."""

import random
from typing import Annotated

from cyclopts import App, Group, Parameter

from tokenmill.bench.client import Client, ServerError
from tokenmill.bench.report import Outputs
from tokenmill.bench.serving import Load, run_load, summarize
from tokenmill.bench.workload import Workload, require_at_least
from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags

app = App(name="bench", help="Measure latency and throughput, offline or against a server.")

WorkloadFlags = Annotated[Workload | None, Parameter(name="*", group=Group("Requests"))]
LoadFlags = Annotated[Load | None, Parameter(name="*", group=Group("Load"))]
OutputFlags = Annotated[Outputs | None, Parameter(name="*", group=Group("Output"))]


@app.command
def latency(
    engine: EngineFlags,
    *,
    input_len: int = 32,
    output_len: int = 128,
    batch_size: int = 8,
    num_iters: int = 5,
    num_iters_warmup: int = 1,
    outputs: OutputFlags = None,
    config: ConfigFlag = None,
) -> None:
    """Time one batch of random prompts from start to end.

    Args:
        input_len: Tokens in each prompt.
        output_len: Tokens in each reply.
        batch_size: Requests in the batch.
        num_iters: Timed runs.
        num_iters_warmup: Runs before those.
    """
    from tokenmill import LLM
    from tokenmill.bench.offline import measure_latency

    sizes = {"input_len": input_len, "output_len": output_len, "batch_size": batch_size}
    require_at_least(1, **sizes, num_iters=num_iters)
    require_at_least(0, num_iters_warmup=num_iters_warmup)
    with LLM(**vars(engine)) as llm:
        report = measure_latency(llm, **sizes, iterations=num_iters, warmups=num_iters_warmup)
    (outputs or Outputs()).write(report, vars(engine) | sizes)


@app.command
def throughput(
    engine: EngineFlags,
    *,
    workload: WorkloadFlags = None,
    outputs: OutputFlags = None,
    config: ConfigFlag = None,
) -> None:
    """Submit many requests at once, and measure tokens per second."""
    from tokenmill import LLM
    from tokenmill.bench.offline import measure_throughput

    workload = workload or Workload()
    rng = random.Random(engine.seed or 0)
    samples = workload.samples(rng)
    with LLM(**vars(engine)) as llm:
        report = measure_throughput(llm, workload, samples, rng)
    (outputs or Outputs()).write(report, vars(engine) | vars(workload))


@app.command
def serve(
    *,
    base_url: str = "http://127.0.0.1:8000",
    model: str | None = None,
    api_key: Annotated[str | None, Parameter(env_var="OPENAI_API_KEY")] = None,
    timeout: int = 600,
    seed: int = 0,
    workload: WorkloadFlags = None,
    load: LoadFlags = None,
    outputs: OutputFlags = None,
    config: ConfigFlag = None,
) -> None:
    """Put load on an OpenAI-compatible server, and measure what its users would see.

    Args:
        base_url: The server, with or without /v1.
        model: By default, the first that the server lists.
        api_key: Sent as a bearer token.
        timeout: Seconds of silence after which a request fails.
        seed: Decides the prompts and their arrival times.
    """
    require_at_least(1, timeout=timeout)
    workload, load = workload or Workload(), load or Load()
    run = run_load(Client(base_url, api_key, timeout), model, workload, load, seed)
    settings = {"base_url": base_url, "seed": seed} | vars(workload) | vars(load)
    (outputs or Outputs()).write(summarize(run), settings)
    for message, _ in run.errors.most_common(1):
        raise ServerError(f"{run.errors.total()} of {len(run.requests)} requests failed: {message}")
