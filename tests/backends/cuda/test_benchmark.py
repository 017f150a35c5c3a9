import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import gpu_job
from benchmarks.gpu import GROUPS, MODELS, Group, Limits, Table, choose_groups
from benchmarks.gpu_job import Job, Llama, Load

pytestmark = pytest.mark.no_gpu

TOY = Llama(1, 32, 32, tied=True, heads=2, kv_heads=1, vocabulary=256, context=32)
LOADS = Load(1, 2, 3, runs=1), Load(2, 5, 1, runs=1, counts_prompts=True), Load(2, 2, 3, runs=1)
TOY_JOB = Job(TOY, kv_cache_bytes=1 << 16, step_tokens=4)

CANNED = """
import json, sys, time
job = json.loads(sys.argv[1])
assert job["quantization"] != "int4", "a kernel has failed"
speed = 150 if job["deterministic"] else 200
print("a line of a library's log", json.dumps([time.monotonic() + 20, [speed] * 3]), sep="\\n")
"""
ON_THE_FAKE = """
import runpy
from tests.support.fake_gpu import FakeGpu, tune_interpreter
from tokenmill.backends.torch.cuda.platform import CUDA
tune_interpreter()
CUDA.open = lambda index, fake=FakeGpu(): fake
runpy.run_module("benchmarks.gpu_job", run_name="__main__")
"""


def rows(table, groups):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.lines(groups)][2:]


def test_the_shapes_have_the_published_numbers_of_weights():
    def weights(model):
        tables = (1 if model.tied else 2) * model.vocabulary * model.width
        return model.layer_weights + tables + (2 * model.layers + 1) * model.width

    assert [weights(model) for model in MODELS.values()] == [1_235_814_400, 8_030_261_248]


def test_each_figure_stands_beside_its_goal_and_a_failure_costs_only_its_own(capsys):
    table = Table(Limits(4e12, 1e13), [sys.executable, "-S", "-c", CANNED])
    found = rows(table, choose_groups([]))
    assert [row[3] for row in found] == [
        "170",
        "35,000",
        "7,300",
        "280",
        "50,000",
        "10",
        "350",
        "850",
    ]
    # A token reads 15.04 GB.
    assert found[0][2:] == ["200 tokens/s", "170", "yes", "75% of the copy", "150", "25.0%", "no"]
    assert found[1][4:6] == ["no", "30% of the matmul"]
    assert 20 <= float(found[5][2].removesuffix(" s")) < 30
    assert [row[2] == "failed" for row in found] == [row[0] == "8B, 4-bit" for row in found]
    assert table.has_failures
    assert "a kernel has failed" in capsys.readouterr().err


def test_the_parts_are_the_whole():
    parts = [group for k in "123" for group in choose_groups(["--part", f"{k}/3"])]
    assert sorted(map(id, parts)) == sorted(map(id, GROUPS.values()))
    for wrong in (["--part", "4/3"], ["70B"]):
        with pytest.raises(SystemExit):
            choose_groups(wrong)


@pytest.mark.slow
@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_a_load_counts_the_tokens_that_its_goal_names(monkeypatch, quantization):
    """By this clock, a call takes a second for each token of a reply."""
    clock, generate = [0], gpu_job.LLM.generate

    def timed(llm, prompts, params, **options):
        clock[0] += params.max_tokens
        return generate(llm, prompts, params, **options)

    monkeypatch.setattr(gpu_job.LLM, "generate", timed)
    monkeypatch.setattr(
        gpu_job, "time", SimpleNamespace(perf_counter=lambda: clock[0], monotonic=int)
    )
    job = replace(TOY_JOB, quantization=quantization, loads=LOADS)
    assert gpu_job.measure(Job.from_json(job.as_json())).speeds == [1, 12, 2]


@pytest.mark.slow
def test_a_toy_model_is_measured_in_new_processes(gpu):
    table = Table(Limits.of(gpu, 1024, 16), [sys.executable, "-c", ON_THE_FAKE])
    groups = [Group("toy", TOY_JOB, dict.fromkeys(LOADS[1:], 0)), Group("toy", TOY_JOB, {})]
    table.compile(groups[1:], 0)
    found = rows(table, groups)
    assert not table.has_failures
    assert [row[4] for row in found[:2]] == ["yes", "yes"]
    assert all(row[7].endswith("%") for row in found[:2])
    assert float(found[2][2].removesuffix(" s")) > 0
