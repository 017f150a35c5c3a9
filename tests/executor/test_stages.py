"""Pipeline stages and replicas in processes of their own: the same bits as one process."""

import asyncio
import dataclasses
import enum
import fcntl
import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.connectors import transfer_config
from tests.support.models import write_llama
from tests.support.parallel import ENDLESS, FEATURES
from tests.support.processes import assert_all_end, assert_only_loopback, has_loaded, spawned
from tokenmill import LLM, AsyncLLM, SamplingParams
from tokenmill.executor.remote import RemoteWorkers
from tokenmill.worker.loading import WorkerReport

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=1)


@pytest.fixture(scope="module")
def pipeline(traffic):
    with spawned() as workers:
        llm = LLM(traffic.model, pipeline_parallel_size=3, **FEATURES)
    with llm:
        yield llm, workers
    assert_all_end(workers, seconds=0)


def test_stages_give_the_same_bits_with_adapters_grammars_and_drafts(pipeline, traffic, expected):
    llm, _ = pipeline
    assert traffic.bits(llm) == expected
    assert traffic.bits(llm, slice(None, None, -1)) == expected[::-1]
    assert llm.stats().num_accepted_tokens > 0


def test_stages_stay_on_loopback_and_need_no_pytorch(pipeline):
    _, workers = pipeline
    assert len(workers) == 3
    assert_only_loopback(workers)
    assert not any(has_loaded(worker, "libtorch") for worker in workers)
    assert all(c.status != "LISTEN" for worker in workers for c in worker.net_connections())


def test_values_of_the_users_own_types_reach_workers_that_cannot_import_them(pipeline):
    salt, number = enum.Enum("Salt", {"A": "a"}, type=str).A, enum.IntEnum("Number", {"A": 5}).A

    class Real(float):
        pass

    def bits(salt, number, real):
        params = SamplingParams(
            seed=number, temperature=real, logit_bias={number: real}, logprobs=1
        )
        prompt = {"prompt_token_ids": [number], "cache_salt": salt}
        return pipeline[0].generate(prompt, params, use_tqdm=False)[0].outputs[0].logprobs

    assert bits(salt, number, Real(0.5)) == bits("a", 5, 0.5)


@pytest.mark.parametrize("within", ["submit", "_next_reply"])
def test_an_interrupt_leaves_the_engine_usable(
    pipeline, traffic, expected, monkeypatch, request, within
):
    llm, workers = pipeline
    assert os.getpgid(0) not in {os.getpgid(worker.pid) for worker in workers}
    original, calls = getattr(RemoteWorkers, within), iter(range(99))

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) in (7, 8):  # The second lands in the cleaning up, or soon after it.
            signal.raise_signal(signal.SIGINT)
        return result

    # A shell starts its background jobs with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with monkeypatch.context() as patch:
        patch.setattr(RemoteWorkers, within, interrupted)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                llm.generate(["a", "b", "c"], ENDLESS, use_tqdm=False)
    assert traffic.bits(llm) == expected


def test_an_interrupt_between_a_plan_and_its_masks_leaves_no_stage_waiting(
    pipeline, traffic, expected, monkeypatch
):
    llm, _ = pipeline

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RemoteWorkers, "restrict", interrupted)
        with pytest.raises(KeyboardInterrupt):
            traffic.bits(llm)
    assert traffic.bits(llm) == expected


@pytest.mark.slow
def test_replicas_of_pipelines_give_the_same_bits_and_share_a_disk_cache(
    traffic, expected, tmp_path
):
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    options = {"pipeline_parallel_size": 2, "kv_transfer_config": disk, **FEATURES}
    with LLM(traffic.model, data_parallel_size=2, **options) as llm:
        assert traffic.bits(llm) == expected
    with LLM(traffic.model, **options) as llm:
        assert traffic.bits(llm, slice(-1, None)) == expected[-1:]
        assert llm.stats().num_transferred_tokens == 128


def test_a_stage_shares_no_entries_with_one_that_follows_other_arithmetic(
    tiny_model, tmp_path, monkeypatch
):
    def count_entries(first_stage):
        def gather(workers, members, kind):
            first, *others = original(workers, members, kind)
            if kind is WorkerReport:
                first = dataclasses.replace(first, kernels=first_stage)
            return [first, *others]

        monkeypatch.setattr(RemoteWorkers, "_gather", gather)
        with LLM(tiny_model, pipeline_parallel_size=2, kv_transfer_config=disk) as llm:
            llm.generate({"prompt_token_ids": [5] * 20}, GREEDY, use_tqdm=False)
        return len(list(tmp_path.rglob("*.kv")))

    original = RemoteWorkers._gather
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    assert [count_entries("avx2"), count_entries("avx512")] == [2, 4]


def test_closing_gives_a_workers_last_saves_their_own_time(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.executor.remote._CLOSE_SECONDS", 0)
    disk = transfer_config("disk", path=str(tmp_path))

    async def ask():
        async for _ in llm.generate({"prompt_token_ids": [5] * 20}, GREEDY):
            pass

    llm = AsyncLLM(tiny_model, distributed_executor_backend="mp", kv_transfer_config=disk)
    try:
        other_writer = os.open(tmp_path / "tokenmill-kv/usage", os.O_RDWR)
        fcntl.flock(other_writer, fcntl.LOCK_EX)
        asyncio.run(ask())
        threading.Timer(0.5, os.close, [other_writer]).start()
    finally:
        llm.shutdown()
    assert len(list(tmp_path.rglob("*.kv"))) == 1


def test_a_lone_worker_process_plans_ahead(traffic, expected):
    options = {"distributed_executor_backend": "mp", "async_scheduling": True, "enable_lora": True}
    with LLM(traffic.model, num_threads=1, **options) as llm:
        assert traffic.bits(llm) == expected


def test_a_script_on_stdin_needs_no_guard_and_no_close(tiny_model):
    folder, name = os.path.split(tiny_model)
    script = (
        "import sys, tokenmill\n"
        f"llm = tokenmill.LLM({name!r}, pipeline_parallel_size=2)\n"
        "output = llm.generate('a', tokenmill.SamplingParams(temperature=0, max_tokens=4))\n"
        "print(list(output[0].outputs[0].token_ids), 'torch' in sys.modules)\n"
    )
    # This returns only once the workers, which share the pipes, have ended too.
    done = subprocess.run(
        [sys.executable], input=script, cwd=folder, capture_output=True, text=True, timeout=120
    )
    with LLM(tiny_model, num_threads=1) as llm:
        tokens = list(llm.generate("a", GREEDY)[0].outputs[0].token_ids)
    assert (done.returncode, done.stdout) == (0, f"{tokens} False\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_activations_far_larger_than_a_socket_buffer_pass_four_stages(tmp_path):
    shape = {"hidden_size": 1024, "head_dim": 16, "num_hidden_layers": 4}
    model = write_llama(tmp_path, **shape)
    prompts = [{"prompt_token_ids": list(range(n, n + 2000))} for n in range(100, 108)]
    results = []
    for stages in (1, 4):
        options = {"max_num_batched_tokens": 4000, "pipeline_parallel_size": stages}
        with LLM(model, num_threads=1, **options) as llm:
            results.append([each.outputs[0].logprobs for each in llm.generate(prompts, GREEDY)])
    assert results[0] == results[1]


@pytest.mark.slow
def test_stages_of_a_real_model_give_the_same_bits(smol_model):
    prompts, results = ["The capital of France is", "One, two,", "def main("], []
    for stages in (1, 2):
        with LLM(smol_model, num_threads=1, pipeline_parallel_size=stages) as llm:
            results.append([each.outputs[0].logprobs for each in llm.generate(prompts, GREEDY)])
    assert results[0] == results[1]
