"""The comparison: `python -m benchmarks.compare --help`."""

import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from rich.console import Console

from benchmarks.job import Engine, Job, Product, Result, Weights, Width, product_of
from benchmarks.lineup import contenders, next_turn
from benchmarks.peers import Peers, compile_ik_bridge
from benchmarks.roofline import Bound, Limits, Shape, bounds
from benchmarks.summary import Run, as_table, summarize
from benchmarks.work import least_work
from benchmarks.workloads import Data, WorkloadName, build
from tokenmill.bench.report import Outputs
from tokenmill.bench.workload import require_at_least
from tokenmill.errors import ConfigError, TokenmillError
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.models.registry import describe_model, open_supported

_ROOT = Path(__file__).resolve().parent.parent
_QUIET = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LARGEST_BLOCK = 32
"""A cache of whole blocks may compute this many tokens of each request again."""

app = App(
    name="python -m benchmarks.compare",
    default_parameter=Parameter(negative=(), consume_multiple=True),
    version_flags=(),
)


@app.default
def compare(
    *,
    data: Annotated[Data | None, Parameter(name="*")] = None,
    peers: Path = _ROOT / "build" / "peers",
    ik: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    gguf: Path | None = None,
    widths: tuple[Width, ...] | None = None,
    workloads: tuple[WorkloadName, ...] = ("decode", "prefill", "batch", "shared"),
    engines: tuple[Product | Engine, ...] | None = None,
    repeats: int = 5,
    drop_behind: float | None = None,
    threads: int | None = None,
    options: str = "{}",
    limits: Path | None = None,
    output_json: Path | None = None,
) -> None:
    """Time tokenmill beside llama.cpp, ik_llama.cpp and OpenVINO GenAI, and print the medians.

    Args:
        peers: The folder that benchmarks/setup_peers.sh filled.
        ik: The folder in which CMake has built ik_llama.cpp.
        model: The model that the peers' files were made from.
        gguf: One file for tokenmill and both llama.cpps to read, in place of --model and --widths.
        widths: Weight widths. By default, all.
        workloads: What to time.
        engines: Whom to time. By default, all that can run. A suffix chooses one cache mode.
        repeats: Runs of each engine on each workload.
        drop_behind: Stop repeating a peer where another peer is this many times as fast.
        threads: Compute threads of each engine. By default, one per core that is allowed.
        options: Further keywords of tokenmill's LLM, as a JSON object.
        limits: The output of benchmarks/limits.cpp, from which to calculate each rate's limit.
        output_json: Also write the table and every run here, after each run.
    """
    require_at_least(1, repeats=repeats, threads=threads, drop_behind=drop_behind)
    Outputs(output_json=output_json)
    keywords, threads = _json_object(options), threads or _cores()
    names, formats = _engines(engines, ik, gguf), _formats(widths, gguf)
    machine = Limits.read(limits, threads) if limits else None
    model = str(gguf.absolute()) if gguf else model
    setups = {
        (width, product_of(engine)): _setup(Peers(peers), model, engine, width)
        for width in formats
        for engine in contenders(names, [])
    }
    checkpoint = open_supported(model)
    tokenizer = Tokenizer(checkpoint.text)
    batches = {name: build(name, data or Data(), tokenizer) for name in workloads}
    calculated: dict[tuple[Weights, str], Bound] = {}
    if machine:
        spec = describe_model(checkpoint)
        for width, own in itertools.product(formats, batches.values()):
            found = bounds(own, Shape.of(spec, width, machine), machine)
            calculated |= {(width, name): bound for name, bound in found.items()}
    heading = {"model": model, "cpu": _cpu_name(), "threads": threads, "options": keywords}

    runs: list[Run] = []
    folder = tempfile.TemporaryDirectory()
    try:
        library = str(compile_ik_bridge(ik, Path(folder.name))) if ik else ""
        for repeat, width, workload in itertools.product(range(repeats), formats, batches):
            earlier = [run for run in runs if (run.width, run.workload) == (width, workload)]
            quantization = {"quantization": width if width in ("int8", "int4") else None}
            own, settings = batches[workload], json.dumps(quantization | keywords)
            for engine in next_turn(contenders(names, own), earlier, repeat, drop_behind):
                python, path = setups[width, product_of(engine)]
                job = Job(engine, path, threads, own, settings, library)
                runs.append(run := launch(python, job, width, workload))
                rates = ", ".join(f"{name} {rate:.1f}" for name, rate in run.rates.items())
                print(f"{repeat + 1}/{repeats} {width} {engine}: {rates}", file=sys.stderr)
                if output_json:
                    table = list(map(asdict, summarize(runs, calculated)))
                    results = {**heading, "table": table, "runs": list(map(asdict, runs))}
                    output_json.write_text(json.dumps(results, indent=2) + "\n")
    finally:  # What was measured before a failure or Ctrl-C is still shown.
        folder.cleanup()
        if runs:
            print(f"{model} on {heading['cpu']}, {threads} threads. Median (lowest to highest):")
            Console(width=240).print(as_table(summarize(runs, calculated)))


def launch(python: Path, job: Job, width: Weights, workload: str) -> Run:
    search_path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as folder:
        job_file, result_file = Path(folder, "job.json"), Path(folder, "result.json")
        job_file.write_text(job.to_json())
        launched_at = time.monotonic()
        process = subprocess.run(
            [python, "-m", "benchmarks.measure", job_file, result_file],
            env=os.environ | _QUIET | {"PYTHONPATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if process.returncode:
            log = "\n".join(process.stdout.splitlines()[-15:])
            raise TokenmillError(f"{job.engine} ended with status {process.returncode}:\n{log}")
        result = Result(**json.loads(result_file.read_text()))
    check_reuse(job, result)
    return Run(
        width,
        workload,
        job.engine,
        result.version,
        result.first_token_at - launched_at,
        result.peak_bytes,
        result.rates,
        result.prompt_tokens,
    )


def check_reuse(job: Job, result: Result) -> None:
    """A lead over a peer whose prefix reuse is off would mean nothing."""
    for name, work in least_work(job.batches).items():
        computed = result.prompt_tokens[name]
        is_wasteful = computed > work.prompt_tokens + _LARGEST_BLOCK * work.requests
        if is_wasteful and job.engine != "tokenmill":
            raise TokenmillError(
                f"{job.engine} is not reusing prefixes: it computed {computed} prompt tokens of "
                f"{name}, which needs {work.prompt_tokens}"
            )


def _engines(
    given: Sequence[Product | Engine] | None, ik: Path | None, gguf: Path | None
) -> Sequence[Product | Engine]:
    if not given:
        usable: dict[Product, bool] = {
            "tokenmill": True,
            "llama.cpp": True,
            "ik_llama.cpp": ik is not None,
            "openvino": gguf is None,
        }
        return [name for name in usable if usable[name]]
    if not ik and any(name.startswith("ik_") for name in given):
        raise ConfigError("ik_llama.cpp needs --ik, the folder in which it was built")
    if gguf and "openvino" in given:
        raise ConfigError("openvino cannot be timed with --gguf; leave it out of --engines")
    return given


def _formats(widths: Sequence[Width] | None, gguf: Path | None) -> Sequence[Weights]:
    if gguf is None:
        return list(dict.fromkeys(widths or ("16-bit", "int8", "int4")))
    if widths:
        raise ConfigError("--gguf times the file's own weights; leave out --widths")
    if not gguf.is_file():
        raise ConfigError(f"--gguf names {gguf}, which is not a file")
    return ["GGUF"]


def _setup(peers: Peers, model: str, engine: Engine, width: Weights) -> tuple[Path, str]:
    """The Python that runs an engine, and the model that it reads."""
    is_installed = product_of(engine) in ("llama.cpp", "openvino")
    python = peers.python() if is_installed else Path(sys.executable)
    if engine == "tokenmill" or width == "GGUF":
        return python, model
    return python, str(peers.model(model, engine, width))


def _json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"--options must be a JSON object, got {text!r}")
    return value


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_name() -> str:
    """With the numbers of its model, since a virtual machine may hide most of the name."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.+)", path.read_text() if path.exists() else ""))
    keys = "cpu family", "model", "CPU implementer", "CPU part"
    numbers = ", ".join(f"{key} {fields[key]}" for key in keys if key in fields)
    name = fields.get("model name", platform.machine())
    return f"{name} ({numbers})" if numbers else name


if __name__ == "__main__":
    try:
        app()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
