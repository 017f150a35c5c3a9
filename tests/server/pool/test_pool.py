"""Several models behind one port, each with a worker process."""

import contextlib
import json
import shutil
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ollama
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import llama_modules, write_adapter
from tests.support.processes import is_running, spawned, wait_until
from tests.support.server import serving
from tests.support.small_models import CONFIG, write_folder
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.config.machine import Machine
from tokenmill.engine.footprint import PROCESS_BYTES
from tokenmill.errors import ConfigError
from tokenmill.frontend.isolated import IsolatedLLM
from tokenmill.lora.request import LoRARequest
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.pool.pool import ModelPool

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"prompt": "Hello", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
ENDLESS = {"prompt": "a", "max_tokens": 2000, "n": 100, "ignore_eos": True, "stream": True}
ONE_MODEL = PROCESS_BYTES + 2**23


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "model"
    write_folder(path)
    return str(path)


def entry(model, name, *, pinned=False, idle_timeout=float("inf"), adapters=(), **options):
    options = {"num_threads": 1, "kv_cache_memory_bytes": 2**22, **options}
    args = EngineArgs(model, chat_template=TEMPLATE, **options)
    own = ServerOptions(served_model_name=(name,), lora_modules=adapters)
    return PoolEntry(args, own, pinned, idle_timeout)


@contextlib.contextmanager
def pooled(*entries, **options):
    options = ServerOptions(models="file", shutdown_timeout=0, **options)
    with spawned() as left, serving(pool := ModelPool(entries, options), options) as server:
        server.pool = pool
        yield server
    assert not any(map(is_running, left))


def states(server):
    return server.http.get("/health").json()["models"]


def cards(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def metric(server, name):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {sample.labels["model_name"]: sample.value for sample in samples}


def complete(server, model):
    reply = server.post("/v1/completions", model=model, return_token_ids=True, **GREEDY)
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"]


def load(server, model):
    """Its worker."""
    with spawned() as new:
        complete(server, model)
    (worker,) = new
    return worker


def test_each_route_answers_with_the_model_that_it_names(folder, tmp_path):
    adapter = write_adapter(tmp_path, llama_modules(CONFIG), gain=3)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with LLM(folder, num_threads=1, enable_lora=True) as llm:
        base, tuned = (
            llm.generate("Hello", params, lora_request=each)[0].outputs[0].token_ids
            for each in (None, LoRARequest("x", 1, adapter))
        )
    with LLM(folder, num_threads=1, runner="pooling") as llm:
        vector = llm.embed("Hello")[0].outputs.embedding
    assert base != tuned
    chat = entry(folder, "chat", enable_lora=True, adapters=(f"tuned={adapter}",))
    embed = entry(folder, "embed", runner="pooling", max_model_len=64, kv_cache_memory_bytes=None)
    with pooled(chat, embed, allow_runtime_lora_updating=True) as server, spawned() as workers:
        wait_until(lambda: all(card["task"] for card in cards(server).values()))
        assert {id_: (c["state"], c["task"], c["parent"]) for id_, c in cards(server).items()} == {
            "chat": ("unloaded", "generate", None),
            "tuned": ("unloaded", "generate", "chat"),
            "embed": ("unloaded", "embed", None),
        }
        refusal = server.refusal("/v1/completions", 404, model=folder, prompt="a")
        assert "this server has 'chat', 'tuned', 'embed'" in refusal["message"]
        assert "model is required" in server.refusal("/v1/completions", prompt="a")["message"]
        assert set(states(server).values()) == {"unloaded"}

        with ThreadPoolExecutor(4) as threads:
            replies = list(threads.map(lambda name: complete(server, name), ["chat", "tuned"] * 2))
        assert replies == [base, tuned] * 2
        reply = server.post("/v1/embeddings", model="embed", input="Hello")
        assert reply["data"][0]["embedding"] == vector
        assert server.post("/v1/rerank", model="embed", query="a", documents=["b"])["results"]
        assert (
            "cannot generate"
            in server.refusal("/v1/completions", model="embed", prompt="a")["message"]
        )
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert server.post(path, model="chat", messages=HELLO, max_tokens=1)["model"] == "chat"
        for name, length in (("chat", 2048), ("embed", 64)):
            assert server.post("/tokenize", model=name, prompt="a")["max_model_len"] == length
            assert (
                server.http.get(f"/tokenizer_info?model={name}").json()["model_max_length"]
                == length
            )
        assert metric(server, "tokenmill:model_loads_total") == {"chat": 1, "embed": 1}
        assert metric(server, "vllm:generation_tokens_total")["chat"] == 4 * 8 + 2
        assert metric(server, "vllm:num_requests_running") == {"chat": 0, "embed": 0}

        loading = {"model": "chat", "lora_path": adapter}
        refusal = server.refusal("/v1/load_lora_adapter", lora_name="embed", **loading)
        assert "belongs to the model 'embed'" in refusal["message"]
        server.http.post("/v1/load_lora_adapter", json={"lora_name": "late", **loading})
        first = server.post("/v1/responses", model="chat", input="Hello", max_output_tokens=1)

        # Adapters, stored responses and totals outlive the model's stay.
        client = ollama.Client(server.url, trust_env=False)
        assert client.generate("chat:latest", keep_alive=0).done_reason == "unload"
        wait_until(lambda: states(server) == {"chat": "unloaded", "embed": "loaded"})
        assert len({model.digest for model in client.list().models}) == 3
        assert [model.name for model in client.ps().models] == ["embed"]
        assert metric(server, "vllm:num_requests_running") == {"embed": 0}
        assert complete(server, "late") == tuned
        again = {"input": "More", "max_output_tokens": 1, "previous_response_id": first["id"]}
        second = server.post("/v1/responses", model="chat", **again)
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
        assert metric(server, "vllm:generation_tokens_total")["chat"] == 5 * 8 + 4
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "late"})
        assert "late" not in cards(server)

        client.embed("embed", "a", keep_alive="200ms")
        wait_until(lambda: states(server)["embed"] == "unloaded")
        client.close()
    assert workers


def test_models_make_room_but_never_under_a_request(folder):
    entries = entry(folder, "pin", pinned=True), entry(folder, "a"), entry(folder, "b")
    huge = entry(folder, "huge", kv_cache_memory_bytes=2**28)
    options = {"memory_budget_bytes": 2 * ONE_MODEL, "allow_runtime_weight_updating": True}
    with pooled(*entries, huge, **options) as server:
        assert states(server)["pin"] == "loaded"
        assert server.http.get("/is_paused?model=pin").json() == {"is_paused": False}
        assert "pinned: true" in server.refusal("/pause?model=a")["message"]
        worker = load(server, "a")
        (stay,) = server.pool.owner_of("a").stays
        freed = weakref.ref(stay.running.llm), weakref.ref(stay.running.llm.tokenizer)
        server.post("/v1/completions", model="a", prompt="a", guided_regex="a+", max_tokens=2)
        refusal = server.refusal("/v1/completions", 503, model="huge", prompt="a")
        assert "beside the pinned models" in refusal["message"]
        assert states(server)["a"] == "loaded"

        holder = server.send("/v1/completions", model="a", **ENDLESS)
        stream = holder.getresponse()
        waiter = server.send("/v1/completions", model="b", **GREEDY)
        wait_until(lambda: states(server)["a"] == "unloading")
        assert all(b"error" not in stream.readline() for _ in range(500))
        assert states(server)["b"] == "loading"
        assert is_running(worker)
        holder.close()
        with contextlib.closing(waiter):
            assert waiter.getresponse().status == 200
        assert states(server) == {"pin": "loaded", "a": "unloaded", "b": "loaded", "huge": "failed"}
        assert not is_running(worker)
        assert [each() for each in freed] == [None, None]
        sizes = metric(server, "tokenmill:model_memory_bytes")
        assert (sizes["a"], sizes["b"]) == (0, sizes["pin"])


def test_a_model_that_fails_fails_only_its_own_requests(folder, tmp_path):
    late = tmp_path / "late"
    with pooled(entry(folder, "good"), entry(str(late), "bad")) as server:
        expected = complete(server, "good")
        refusal = server.refusal("/v1/completions", 503, model="bad", prompt="a")
        assert "is not a file or folder" in refusal["message"]
        assert "is not a file or folder" in cards(server)["bad"]["error"]
        statuses = [server.http.get(f"/health?model={n}").status_code for n in ("good", "bad", "x")]
        assert statuses == [200, 503, 404]

        shutil.copytree(folder, late)
        worker = load(server, "bad")
        assert cards(server)["bad"]["error"] is None
        with contextlib.closing(server.send("/v1/completions", model="bad", **ENDLESS)) as holder:
            stream = holder.getresponse()
            worker.rlimit(psutil.RLIMIT_CORE, (0, 0))
            worker.send_signal(signal.SIGSEGV)
            *_, last, _ = stream.read().split(b"data: ")
        assert "Segmentation fault" in json.loads(last)["error"]["message"]
        wait_until(lambda: states(server) == {"good": "loaded", "bad": "failed"})
        assert complete(server, "good") == complete(server, "bad") == expected
        assert metric(server, "tokenmill:model_failures_total") == {"good": 0, "bad": 2}
        assert metric(server, "tokenmill:model_loads_total") == {"good": 1, "bad": 2}


def test_a_load_that_ends_its_thread_fails_like_any_other(folder, monkeypatch):
    monkeypatch.setattr(IsolatedLLM, "from_engine_args", lambda _: sys.exit("no licence"))
    with pooled(entry(folder, "a")) as server:
        assert "no licence" in server.refusal("/v1/completions", 503, prompt="a")["message"]
        assert metric(server, "tokenmill:model_memory_bytes") == {"a": 0}


def test_a_server_stops_without_waiting_for_a_load(folder, monkeypatch):
    began, never = threading.Event(), threading.Event()
    monkeypatch.setattr(IsolatedLLM, "from_engine_args", lambda _: began.set() or never.wait())
    with pooled(entry(folder, "a")) as server:
        waiter = server.send("/v1/completions", prompt="a")
        assert began.wait(60)
    never.set()
    with contextlib.closing(waiter):
        reply = waiter.getresponse()
        assert reply.status == 503
        assert b"the server is stopping" in reply.read()


@pytest.mark.slow
def test_a_stuck_worker_is_ended(folder, monkeypatch):
    monkeypatch.setattr("tokenmill.executor.remote._CLOSE_SECONDS", 0.1)
    with pooled(entry(folder, "a")) as server:
        worker = load(server, "a")
        next(iter(server.pool.listed[0].stays)).running.llm.step_timeout = 1
        worker.suspend()
        server.refusal("/v1/completions", 503, model="a", prompt="a")
        assert "stuck" in cards(server)["a"]["error"]
        assert complete(server, "a")
        assert not is_running(worker)


@pytest.mark.slow
def test_a_model_leaves_when_idle(folder):
    with pooled(entry(folder, "a", idle_timeout=1)) as server:
        worker = load(server, "a")
        assert states(server) == {"a": "loaded"}
        wait_until(lambda: not is_running(worker) and states(server) == {"a": "unloaded"})


def test_busy_models_share_the_cores(folder, monkeypatch):
    limits, original = [], IsolatedLLM.limit_threads
    monkeypatch.setattr(Machine, "num_threads", lambda _: 2)
    monkeypatch.setattr(
        IsolatedLLM, "limit_threads", lambda llm, most: original(llm, most) or limits.append(most)
    )
    with pooled(entry(folder, "a", num_threads=2), entry(folder, "b", num_threads=2)) as server:
        alone = complete(server, "b")
        with contextlib.closing(server.send("/v1/completions", model="a", **ENDLESS)) as holder:
            stream = holder.getresponse()
            stream.readline()
            assert limits == []
            assert complete(server, "b") == alone
            wait_until(lambda: limits == [1, 1, 2])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"name": "a"}, {}, "two models or adapters have the name 'a'"),
        ({"adapters": ("a=x",), "enable_lora": True}, {}, "have the name 'a'"),
        ({"adapters": ("c=x",)}, {}, "b: --lora-modules and"),
        ({}, {"allow_runtime_lora_updating": True}, "needs a model with enable_lora"),
    ],
)
def test_a_list_that_cannot_work_is_refused_at_once(changes, options, message):
    with pytest.raises(ConfigError, match=message):
        ModelPool(
            [entry("x", "a"), entry("y", **{"name": "b"} | changes)], ServerOptions(**options)
        )
