"""Prometheus metrics under vLLM's names, labels and buckets, so that its dashboards work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.runtime.observation import Activity, SequenceRecord
from tokenmill.frontend.types.outputs import FinishReason
from tokenmill.messages.request import EngineStats

_SLOW = 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_FIRST_TOKEN = 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_SLOW, 160, 640, 2560
_NEXT_TOKEN = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SLOW
_MINUTES = 60, 120, 240, 480, 960, 1920, 7680
_REQUEST = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES


def cache_usage(stats: EngineStats) -> float:
    """The share of blocks that requests hold."""
    return 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0.0


def durations(record: SequenceRecord) -> dict[str, float]:
    """The seconds of each phase that an ended sequence went through."""
    bounds = {
        "total": (record.arrived_at, record.ended_at),
        "queue": (record.arrived_at, record.scheduled_at),
        "inference": (record.scheduled_at, record.ended_at),
        "prefill": (record.scheduled_at, record.first_token_at),
        "decode": (record.first_token_at, record.last_token_at),
    }
    return {phase: b - a for phase, (a, b) in bounds.items() if a is not None and b is not None}


class Metrics:
    """`observe` runs on the engine's thread. What the engine counts itself is read at a scrape."""

    media_type = "text/plain; version=0.0.4"

    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._registry = registry = CollectorRegistry()
        labels = {"model_name": model_name, "engine": "0"}
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(llm, labels))

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Callable[[float], None]:
            family = Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=buckets)
            return family.labels(**labels).observe

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._generation_tokens = counter("generation_tokens", "Generated tokens.")
        ended = Counter(
            "vllm:request_success",
            "Sequences that have ended.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self._ended = {
            reason: ended.labels(*labels.values(), reason) for reason in get_args(FinishReason)
        }

        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN
        )
        self._next_token = histogram(
            "inter_token_latency_seconds", "From one step's tokens to the next's.", _NEXT_TOKEN
        )
        self._phases = {
            phase: histogram(f"{name}_seconds", text, _REQUEST)
            for phase, name, text in (
                ("total", "e2e_request_latency", "From arrival to the end."),
                ("queue", "request_queue_time", "From arrival to the first step."),
                ("inference", "request_inference_time", "From the first step to the end."),
                ("prefill", "request_prefill_time", "From the first step to the first token."),
                ("decode", "request_decode_time", "From the first token to the last."),
            )
        }
        longest = llm.model_config.max_model_len
        lengths = [n for e in range(10) for n in (10**e, 2 * 10**e, 5 * 10**e) if n <= longest]
        self._prompt_length = histogram("request_prompt_tokens", "Tokens of a prompt.", lengths)
        self._reply_length = histogram("request_generation_tokens", "Tokens of a reply.", lengths)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def observe(self, activity: Activity) -> None:
        self._prompt_tokens.inc(activity.prompt_tokens)
        self._generation_tokens.inc(activity.generated_tokens)
        for seconds in activity.first_token_latencies:
            self._first_token(seconds)
        for seconds in activity.token_gaps:
            self._next_token(seconds)
        for record in activity.ended:
            self._ended[record.finish_reason].inc()
            if record.finish_reason in ("stop", "length"):
                self._observe_whole(record)

    def _observe_whole(self, record: SequenceRecord) -> None:
        self._prompt_length(record.num_prompt_tokens)
        self._reply_length(record.num_generated_tokens)
        for phase, seconds in durations(record).items():
            self._phases[phase](seconds)


class _EngineCollector(Collector):
    def __init__(self, llm: AsyncLLM, labels: Mapping[str, str]) -> None:
        self._llm = llm
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        stats, cache = self._llm.stats(), self._llm.config.scheduler
        yield self._gauge("num_requests_running", "Sequences in the batch.", stats.num_running)
        yield self._gauge("num_requests_waiting", "Sequences in the queue.", stats.num_waiting)
        yield self._gauge("kv_cache_usage_perc", "Blocks in use, from 0 to 1.", cache_usage(stats))
        yield self._gauge(
            "cache_config_info",
            "The KV cache's settings, as labels.",
            1,
            block_size=str(cache.block_size),
            num_gpu_blocks=str(stats.num_blocks),
            enable_prefix_caching=str(cache.enable_prefix_caching),
        )
        totals = [
            ("num_preemptions", "Times that a sequence lost its blocks.", stats.num_preemptions),
            ("prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Prompt tokens found.", stats.prefix_cache_hits),
        ]
        if self._llm.args.kv_transfer_config is not None:
            loaded = stats.num_transferred_tokens
            totals.append(("external_prefix_cache_hits", "Tokens from a connector.", loaded))
        if self._llm.args.speculative_config is not None:
            totals += [
                ("spec_decode_num_drafts", "Drafts that were verified.", stats.num_drafts),
                ("spec_decode_num_draft_tokens", "Drafted tokens.", stats.num_draft_tokens),
                ("spec_decode_num_accepted_tokens", "Accepted tokens.", stats.num_accepted_tokens),
            ]
        for name, text, total in totals:
            family = CounterMetricFamily(f"vllm:{name}", text, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), total)
            yield family

    def _gauge(self, name: str, text: str, value: float, **more: str) -> Metric:
        labels = {**self._labels, **more}
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
