"""Metrics, request ids and the status line."""

import contextlib
import dataclasses
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import HeldEngine, running_server, wait_until
from tokenmill.frontend.runtime.observation import Activity
from tokenmill.messages.request import EngineStats
from tokenmill.server.telemetry.status import StatusLine

HELLO = [{"role": "user", "content": "Hello"}]
VLLM_TYPES = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc "
    "gpu_cache_usage_perc cache_config_info",
    "counter": "prompt_tokens generation_tokens request_success num_preemptions "
    "prefix_cache_queries prefix_cache_hits gpu_prefix_cache_queries gpu_prefix_cache_hits",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds "
    "e2e_request_latency_seconds request_queue_time_seconds request_prompt_tokens "
    "request_generation_tokens request_max_num_generation_tokens time_per_output_token_seconds "
    "request_time_per_output_token_seconds",
}


@contextlib.contextmanager
def rises(server):
    """By how much each sample has grown, once the block has ended."""
    wait_until(lambda: not server.llm.stats().num_running)
    before, rise = server.metrics(), {}
    yield rise
    rise.update({name: value - before[name] for name, value in server.metrics().items()})


def test_the_names_types_labels_and_buckets_are_vllms(server):
    families = {f.name: f for f in text_string_to_metric_families(server.http.get("/metrics").text)}
    for kind, names in VLLM_TYPES.items():
        for family in (families[f"vllm:{name}"] for name in names.split()):
            assert family.type == kind
            assert family.samples[0].labels.items() >= {("model_name", "tiny"), ("engine", "0")}

    def bounds(name):
        samples = families[f"vllm:{name}"].samples
        return " ".join(f"{float(s.labels['le']):g}" for s in samples if "le" in s.labels)

    assert bounds("request_prompt_tokens") == "1 2 5 10 20 50 100 200 500 1000 2000 inf"
    assert bounds("time_to_first_token_seconds") == (
        "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 20 40 80 160 640 "
        "2560 inf"
    )
    assert bounds("inter_token_latency_seconds") == (
        "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 20 40 80 inf"
    )
    assert bounds("request_queue_time_seconds") == (
        "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680 inf"
    )


def test_the_counts_agree_with_the_usage_of_replies(server):
    body = {"prompt": list(range(700, 740)), "max_tokens": 7, "ignore_eos": True}
    with rises(server) as rise:
        usages = [server.post("/v1/completions", **body)["usage"] for _ in range(2)]
        with server.saying("Hi"):
            usages.append(server.post("/v1/chat/completions", messages=HELLO)["usage"])
        server.refusal("/v1/completions", prompt=[])
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    generated = sum(usage["completion_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert rise["prompt_tokens_total"] == rise["request_prompt_tokens_sum"] == prompt
    assert rise["generation_tokens_total"] == rise["request_generation_tokens_sum"] == generated
    assert (rise["prefix_cache_queries_total"], rise["prefix_cache_hits_total"]) == (prompt, cached)
    assert cached >= 32
    assert [rise["request_success_total", reason] for reason in ("length", "stop")] == [2, 1]
    assert rise["inter_token_latency_seconds_count"] == generated - 3
    first, gaps, queue, total = (
        rise[f"{name}_seconds_sum"]
        for name in (
            "time_to_first_token",
            "inter_token_latency",
            "request_queue_time",
            "e2e_request_latency",
        )
    )
    assert 0 < queue < first < first + gaps <= total


def test_a_request_counts_its_longest_reply_and_each_reply_its_mean_gap(server):
    body = {"prompt": "a", "n": 6, "seed": 0, "allowed_token_ids": [5, 6, 7], "stop_token_ids": [7]}
    body |= {"logit_bias": {"7": -1}, "return_token_ids": True}
    with rises(server) as rise:
        lengths = [len(c["token_ids"]) for c in server.post("/v1/completions", **body)["choices"]]
    assert len(set(lengths)) > 1
    longest = [rise[f"request_max_num_generation_tokens_{part}"] for part in ("count", "sum")]
    assert longest == [1, max(lengths)]
    assert rise["request_time_per_output_token_seconds_count"] == sum(n > 1 for n in lengths)
    with rises(server) as rise:
        server.post("/v1/completions", prompt="a", max_tokens=5, ignore_eos=True)
    mean = rise["inter_token_latency_seconds_sum"] / 4
    assert rise["request_time_per_output_token_seconds_sum"] == pytest.approx(mean)


def test_the_gauges_follow_the_queue_and_a_client_that_leaves_is_an_abort(server):
    body = {"prompt": "a", "n": 260, "max_tokens": 1000, "ignore_eos": True}
    with rises(server) as rise:
        with HeldEngine() as engine, contextlib.closing(server.send("/v1/completions", **body)):
            engine.step_until(lambda: server.llm.stats().num_running == 256)
            busy = server.metrics()
        wait_until(lambda: server.metrics()["num_requests_running"] == 0)
    assert (busy["num_requests_running"], busy["num_requests_waiting"]) == (256, 4)
    assert busy["kv_cache_usage_perc"] == pytest.approx(256 / server.llm.stats().num_blocks)
    assert rise["request_success_total", "abort"] == 260
    assert rise["e2e_request_latency_seconds_count"] == 0


def test_speculation_is_counted(tiny_model):
    config = {"method": "ngram", "num_speculative_tokens": 3}
    with running_server(tiny_model, speculative_config=config) as server:
        server.post("/v1/completions", prompt=[9] * 8, allowed_token_ids=[9], max_tokens=20)
        metrics = server.metrics()
    drafts, drafted, accepted = (
        metrics[f"spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts < drafted == accepted
    assert metrics["generation_tokens_total"] == 20
    assert metrics["inter_token_latency_seconds_count"] == 19 - accepted


def test_a_request_id_reaches_the_clients_and_the_reply(client, claude):
    reply = client.completions.create(model="tiny", prompt="a", max_tokens=1)
    assert reply.id == f"cmpl-{reply._request_id}"
    message = claude.messages.create(model="tiny", messages=HELLO, max_tokens=1)
    assert re.fullmatch("[0-9a-f]{32}", message._request_id)
    assert message._request_id != reply._request_id


@pytest.mark.parametrize(
    ("offered", "is_kept"),
    [("trace-7.a_B", True), ("", False), ("two words", False), ("a" * 129, False), ("é", False)],
)
def test_only_a_sane_request_id_is_taken_over(server, offered, is_kept):
    response = server.http.get("/absent", headers={"x-request-id": offered.encode()})
    expected = re.escape(offered) if is_kept else "[0-9a-f]{32}"
    assert re.fullmatch(expected, response.headers["x-request-id"])


def test_a_500_has_its_request_id_and_its_cause_is_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(server.llm, "tokenize", None)
    headers = {"x-request-id": "mine", "connection": "close"}
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert (response.status_code, response.headers["x-request-id"]) == (500, "mine")
    # uvicorn logs it after the reply has gone, so without this wait it could land in the next test.
    wait_until(lambda: any(r.exc_info and r.exc_info[0] is TypeError for r in caplog.records))


def test_the_status_line_tells_of_its_interval_and_is_silent_when_idle(monkeypatch):
    stats, clock = EngineStats(0, 0, 10, 10, 1, num_draft_tokens=100, num_accepted_tokens=100), 0
    monkeypatch.setattr("tokenmill.server.telemetry.status.monotonic", lambda: clock)
    status = StatusLine(lambda: stats)
    assert status.take() is None

    status.observe(Activity(generated_tokens=55))
    stats, clock = EngineStats(3, 2, 6, 10, 5, 200, 50, 0, 9, 130, 112, 200), 10
    assert status.take() == (
        "20.0 prompt and 5.5 generated tokens/s; 3 running, 2 waiting; KV cache 40.0% used; "
        "25.0% prefix hits; 4 preempted; 30 tokens drafted, 12 accepted"
    )
    stats, clock = dataclasses.replace(stats, num_running=0, num_waiting=0), 20
    assert status.take() is None
