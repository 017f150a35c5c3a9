"""Workers that fail or are killed, and parents that are."""

import asyncio
import contextlib
import importlib.util
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.parallel import ENDLESS
from tests.support.processes import assert_all_end, descendants, spawned, wait_until
from tokenmill import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.frontend.runtime.router import Router

SHORT = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@contextlib.contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "tokenmill", "serve", model, "--port", "0", *flags]
    command.append("--engine-process=false")  # So that its children are the workers.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, pattern):
    log = ""
    while not (match := re.search(pattern, log)):
        log += (line := process.stderr.readline())
        assert line, log
    return match


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_memory_bytes": 100}, "kv_cache_memory_bytes is 100, but one block takes"),
        ({"isa": "abacus"}, "TOKENMILL_CPU_ISA is 'abacus'"),
    ],
    ids=["cache", "weights"],
)
def test_a_workers_error_at_start_up_is_the_users_error(tiny_model, monkeypatch, options, message):
    options = dict(options)
    monkeypatch.setenv("TOKENMILL_CPU_ISA", options.pop("isa", ""))
    with spawned() as left, pytest.raises(ConfigError, match=f"^{message}"):
        LLM(tiny_model, pipeline_parallel_size=2, **options)
    assert left == []


@pytest.mark.parametrize(
    ("package", "options"),
    [("torch", {"tensor_parallel_size": 2}), ("ray", {"distributed_executor_backend": "ray"})],
)
def test_a_missing_extra_is_named(tiny_model, monkeypatch, package, options):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == package else find(n))
    with pytest.raises(ConfigError, match=rf"pip install 'tokenmill\[{package}\]'"):
        LLM(tiny_model, **options)


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (
            "__main__",
            ConfigError,
            "compilation_config cannot be sent .*fuse is defined in the main",
        ),
        (__name__, ConfigError, "compilation_config cannot be sent"),
        ("only_here", EngineStoppedError, "cannot be read: No module named 'only_here'"),
    ],
    ids=["script", "nameless", "missing on the worker's host"],
)
def test_code_that_a_worker_cannot_import_is_named(tiny_model, monkeypatch, module, error, message):
    def fuse(graph):
        pass

    fuse.__module__, fuse.__qualname__ = module, "fuse"
    monkeypatch.setitem(sys.modules, "only_here", types.SimpleNamespace(fuse=fuse))
    options = {"backend": "torch", "compilation_config": {"inductor_passes": {"fuse": fuse}}}
    with spawned() as left, pytest.raises(error, match=message):
        LLM(tiny_model, distributed_executor_backend="mp", **options)
    assert left == []


def test_a_killed_idle_stage_ends_the_others_and_fails_the_next_call(tiny_model):
    with spawned() as workers:
        llm = LLM(tiny_model, pipeline_parallel_size=2)
    with llm:
        workers[1].terminate()
        assert_all_end(workers)
        for _ in range(2):
            with pytest.raises(EngineStoppedError, match=r"stage 1 \(pid \d+ .* signal 15"):
                llm.generate("a")


def test_a_killed_stage_fails_its_requests_and_the_server(traffic):
    body = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with serving(traffic.model, "-pp", "2") as server:
        url = read_until(server, r"at (http://\S+)/v1")[1]
        workers = descendants(server.pid)
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as response:
            lines = response.iter_lines()
            next(lines)
            workers[0].kill()
            killed_at = time.monotonic()
            assert re.search(r'"error".*stage 0 .* SIGKILL', "".join(lines))
        assert time.monotonic() - killed_at < 10
        with contextlib.suppress(httpx.TransportError):
            assert httpx.get(f"{url}/health").status_code == 503
        assert "stage 0" in server.communicate(timeout=60)[1]
    assert server.returncode == 1
    assert_all_end(workers)


def test_a_stream_outlives_its_replica_with_the_same_bits_until_the_last_is_killed(traffic):
    form = StructuredOutputsParams(regex="[a-z ]{3000}")
    params = SamplingParams(
        max_tokens=400, seed=1, logprobs=1, presence_penalty=0.5, structured_outputs=form
    )

    async def last(stream):
        return [output async for output in stream][-1].outputs[0]

    async def scenario(llm, workers):
        stream = llm.generate("a", params, "a")
        await anext(stream)
        workers[0].kill()
        moved = await last(stream)
        await llm.check_health()
        assert llm.stats().prefix_cache_queries > 2  # Its reply so far was computed again.
        assert moved == await last(llm.generate("a", params, "again"))
        assert len(moved.token_ids) == 400

        wait_until(lambda: llm.stats().num_replica_restarts == 1)
        workers[1].kill()
        wait_until(lambda: llm.stats().num_replicas == 1)
        assert moved == await last(llm.generate("a", params, "restarted"))
        for process in psutil.Process().children():
            if process not in before:
                process.kill()
        with pytest.raises(EngineStoppedError, match=r"no replica is left.*SIGKILL"):
            await last(llm.generate("f", ENDLESS, "f"))

    before = psutil.Process().children()
    with spawned() as workers:
        llm = AsyncLLM(traffic.model, data_parallel_size=2, max_replica_restarts=1)
    try:
        asyncio.run(scenario(llm, workers))
    finally:
        llm.shutdown()
    assert psutil.Process().children() == before


def test_a_stopped_replica_holds_up_no_request_and_no_shutdown(traffic, caplog):
    async def scenario(llm, workers):
        async with contextlib.aclosing(llm.generate("a", ENDLESS, "a")) as stream:
            await anext(stream)
            workers[0].suspend()
            wait_until(lambda: "Replica 0 is silent; 1 sequences move" in caplog.text)
            lengths = [len((await anext(stream)).outputs[0].token_ids) for _ in range(3)]
            assert lengths == sorted(set(lengths))
        for name in "bcde":
            assert [output async for output in llm.generate(name, SHORT, name)][-1].finished
        assert caplog.text.count("is silent") == 1
        llm.step_timeout = 0.5
        await llm.check_health()

    with spawned() as workers:
        llm = AsyncLLM(traffic.model, data_parallel_size=2)
    try:
        asyncio.run(scenario(llm, workers))
    finally:
        llm.step_timeout = 300
        llm.shutdown()
    assert_all_end(workers)


@pytest.mark.slow
def test_tokens_that_a_replica_dies_without_reporting_are_generated_again(tiny_model, monkeypatch):
    settings = {"max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    params = [SamplingParams(seed=seed, **settings) for seed in range(7)]
    params.append(SamplingParams(use_beam_search=True, n=2, temperature=0, max_tokens=20))
    deliver = Router.deliver

    def killing(router, outputs):
        if workers and any(len(output.token_ids) > 1 for output in outputs):
            workers.pop().kill()
            workers.clear()
        return deliver(router, outputs)

    with spawned() as workers:
        llm = LLM(tiny_model, data_parallel_size=2, num_threads=1, max_replica_restarts=0)
    with llm:
        expected = llm.generate(["a"] * 8, params, use_tqdm=False)
        monkeypatch.setattr(Router, "deliver", killing)
        moved = llm.generate(["a"] * 8, params, use_tqdm=False)
        assert llm.stats().num_replicas == 1
    assert [each.outputs for each in moved] == [each.outputs for each in expected]


def test_a_batch_loses_no_line_with_a_replica(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True, "seed": 0}
    line = {"url": "/v1/completions", "body": body}
    source.write_text("".join(json.dumps(line | {"custom_id": str(n)}) + "\n" for n in range(60)))
    command = [sys.executable, "-m", "tokenmill", "run-batch", tiny_model, "-dp", "2"]
    command += ["--max-num-seqs", "2", "-i", source, "-o", target]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as batch:
        worker = psutil.Process(int(read_until(batch, r"replica 0 \(pid (\d+)")[1]))
        wait_until(lambda: target.exists() and target.stat().st_size)
        worker.kill()
        assert "Out of service: replica 0" in batch.communicate(timeout=120)[1]
    replies = [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]
    assert (batch.returncode, len(replies)) == (0, 60)
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1


def test_a_request_that_loses_two_replicas_gets_a_503(traffic):
    body = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}
    with serving(traffic.model, "-dp", "3", "--max-replica-restarts", "0") as server:
        pids = [read_until(server, rf"replica {n} \(pid (\d+)")[1] for n in range(3)]
        url = read_until(server, r"at (http://\S+)/v1")[1]
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(httpx.post, f"{url}/v1/completions", json=body, timeout=120)
            for count, pid in enumerate(pids[:2]):
                wanted = rf"(?s)requests_running\S* 1.*tokenmill:replicas\S* {3 - count}"
                wait_until(lambda w=wanted: re.search(w, httpx.get(f"{url}/metrics").text))
                psutil.Process(int(pid)).kill()
        assert reply.result().status_code == 503
        assert "replica 1 failed" in reply.result().text
        assert httpx.get(f"{url}/health").status_code == 200


def test_a_replica_is_not_restarted_on_files_that_have_changed(tiny_model, tmp_path, caplog):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with spawned() as workers:
        llm = LLM(model, data_parallel_size=2, max_replica_restarts=1)
    with llm:
        next(model.glob("*.safetensors")).touch()
        workers[0].kill()
        wait_until(lambda: "stays out of service" in caplog.text)
        assert "have changed since start-up" in caplog.text
        assert llm.generate("a", SHORT, use_tqdm=False)[0].finished


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("signal_", "moment"),
    [
        (signal.SIGKILL, "starting"),
        (signal.SIGKILL, "serving"),
        (signal.SIGINT, "loading"),
        slow(signal.SIGKILL, "loading"),
        slow(signal.SIGINT, "starting"),
        slow(signal.SIGINT, "serving"),
        *(slow(signal.SIGTERM, moment) for moment in ("starting", "loading", "serving")),
    ],
)
def test_no_worker_outlives_its_parent(tiny_model, signal_, moment):
    # Ranks import PyTorch, which makes loading last long enough to aim at.
    with serving(tiny_model, "-tp" if moment == "loading" else "-pp", "2") as server:
        if moment != "starting":
            read_until(server, "rank 1" if moment == "loading" else "at http://")
        wait_until(lambda: len(psutil.Process(server.pid).children()) == 2)
        workers = descendants(server.pid)
        server.send_signal(signal_)
        assert_all_end(workers, seconds=30)
        assert "Traceback" not in server.communicate(timeout=60)[1]
