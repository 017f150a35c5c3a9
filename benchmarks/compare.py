"""The comparison: `python -m benchmarks.compare --help`."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from cyclopts import App, Parameter
from rich.console import Console

from benchmarks.job import Batch, Engine, Job, Result, Width
from benchmarks.summary import Run, as_table, summarize
from benchmarks.workloads import Data, WorkloadName, build
from tokenmill.bench.report import Outputs
from tokenmill.bench.workload import require_at_least
from tokenmill.errors import ConfigError, TokenmillError
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.models.registry import open_supported

Product: TypeAlias = Literal["tokenmill", "llama.cpp", "openvino"]

_ROOT = Path(__file__).resolve().parent.parent
_GGUF = {"16-bit": "f16.gguf", "int8": "q8_0.gguf", "int4": "q4_0.gguf"}
_OPENVINO = {"16-bit": "ov-fp16", "int8": "ov-int8", "int4": "ov-int4"}
_QUIET = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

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
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    widths: tuple[Width, ...] = ("16-bit", "int8", "int4"),
    workloads: tuple[WorkloadName, ...] = ("decode", "prefill", "batch", "shared"),
    engines: tuple[Product, ...] = ("tokenmill", "llama.cpp", "openvino"),
    repeats: int = 3,
    threads: int | None = None,
    options: str = "{}",
    output_json: Path | None = None,
) -> None:
    """Time tokenmill beside llama.cpp and OpenVINO GenAI, and print medians and ratios.

    Args:
        peers: The folder that benchmarks/setup_peers.sh filled.
        model: The model that the peers' files were made from.
        widths: Weight widths.
        workloads: What to time.
        engines: Whom to time.
        repeats: Runs of each engine on each workload.
        threads: Compute threads of each engine. By default, one per core that is allowed.
        options: Further keywords of tokenmill's LLM, as a JSON object.
        output_json: Also write the table and every run here, after each run.
    """
    require_at_least(1, repeats=repeats, threads=threads)
    Outputs(output_json=output_json)
    keywords, threads, peers = _json_object(options), threads or _cores(), peers.absolute()
    if set(engines) != {"tokenmill"}:
        _check_peers(peers, model, engines, widths)
    tokenizer = Tokenizer(open_supported(model).text)
    batches = {name: build(name, data or Data(), tokenizer) for name in workloads}

    runs: list[Run] = []
    try:
        for repeat, width, workload in itertools.product(range(repeats), widths, batches):
            # A machine's speed drifts, so the engines take turns, and each repeat has another lead.
            line = list(_contenders(engines, batches[workload]))
            for engine in line[repeat % len(line) :] + line[: repeat % len(line)]:
                ours = engine == "tokenmill"
                job = Job(
                    engine,
                    model if ours else str(_peer_model(peers, engine, width)),
                    threads,
                    batches[workload],
                    json.dumps({"quantization": None if width == "16-bit" else width} | keywords),
                )
                run = _launch(
                    Path(sys.executable) if ours else _python(peers), job, width, workload
                )
                runs.append(run)
                rates = ", ".join(f"{name} {rate:.1f}" for name, rate in run.rates.items())
                print(f"{repeat + 1}/{repeats} {width} {engine}: {rates}", file=sys.stderr)
                if output_json:
                    document = {"model": model, "threads": threads, "options": keywords}
                    table, every_run = map(asdict, summarize(runs)), map(asdict, runs)
                    results = {**document, "table": list(table), "runs": list(every_run)}
                    output_json.write_text(json.dumps(results, indent=2) + "\n")
    finally:  # What was measured before a failure or Ctrl-C is still shown.
        if runs:
            Console(width=120).print(as_table(summarize(runs)))


def _contenders(engines: Sequence[Product], batches: Sequence[Batch]) -> Iterator[Engine]:
    yield from engines
    if "llama.cpp" in engines and any(len(batch.prompts) > 1 for batch in batches):
        yield "llama.cpp-unified"


def _launch(python: Path, job: Job, width: Width, workload: str) -> Run:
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
    launch = result.first_token_at - launched_at
    return Run(width, workload, job.engine, result.version, launch, result.peak_bytes, result.rates)


def _python(peers: Path) -> Path:
    return peers / "env" / "bin" / "python"


def _peer_model(peers: Path, engine: Engine, width: Width) -> Path:
    return peers / (_OPENVINO if engine == "openvino" else _GGUF)[width]


def _check_peers(
    peers: Path, model: str, engines: Sequence[Product], widths: Sequence[Width]
) -> None:
    models = [_peer_model(peers, e, width) for e in engines if e != "tokenmill" for width in widths]
    for path in (_python(peers), *models):
        if not path.exists():
            raise ConfigError(f"{path} is missing; run benchmarks/setup_peers.sh")
    label = peers / "model.txt"
    if label.exists() and (converted := label.read_text().strip()) != model:
        raise ConfigError(f"{peers} holds {converted}, but --model is {model}")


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


if __name__ == "__main__":
    try:
        app()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
