"""Prometheus metrics under vLLM's names, labels and buckets, so that its dashboards work."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from tokenmill.frontend.multiprocess import MultiprocessLLM
from tokenmill.frontend.runtime.observation import Activity, SequenceRecord
from tokenmill.frontend.types.outputs import FinishReason
from tokenmill.messages.request import EngineStats
from tokenmill.server.telemetry.histogram import BatchHistogram

MEDIA_TYPE = "text/plain; version=0.0.4"

_PROCESS = ProcessCollector(registry=None)
_SUMMED_OVER_PROCESSES = frozenset(
    {"process_cpu_seconds", "process_resident_memory_bytes", "process_virtual_memory_bytes"}
)
"""They count the engine too, whether or not it has a process of its own."""
_SLOW = 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_FIRST_TOKEN = 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_SLOW, 160, 640, 2560
_NEXT_TOKEN = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SLOW
_MINUTES = 60, 120, 240, 480, 960, 1920, 7680
_REQUEST = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES
_OLDER_NAME = "An older name of another metric, which vLLM's production stack still reads."


def cache_usage(stats: EngineStats) -> float:
    """The share of blocks that requests hold, or of state slots if that is higher."""
    pools = (
        (stats.num_free_blocks, stats.num_blocks),
        (stats.num_free_state_slots, stats.num_state_slots),
    )
    return max((1 - free / total for free, total in pools if total), default=0.0)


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


def metrics_text(families: Iterable[Metric]) -> bytes:
    """With the process's own. The format wants the samples of one name together."""
    merged: dict[str, Metric] = {}
    for family in (*_PROCESS.collect(), *families):
        if (first := merged.setdefault(family.name, family)) is family:
            continue
        if family.name in _SUMMED_OVER_PROCESSES:
            (own,), (other,) = first.samples, family.samples
            first.samples = [own._replace(value=own.value + other.value)]
        else:
            first.samples += family.samples
    return generate_latest(_Collected(merged.values()))


@dataclass
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    """Of one model. What its engine counts itself is read at a scrape, while it is loaded."""

    def __init__(self, llm: AsyncLLM, model_name: str, *, is_alone: bool = True) -> None:
        self._registry = registry = CollectorRegistry()
        self._labels = labels = {"model_name": model_name, "engine": "0"}
        self._adapters = None
        if llm.args.enable_lora:
            self._adapters = _AdapterCollector(llm.args.max_loras, {} if is_alone else labels)
            registry.register(self._adapters)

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
        names = {
            "vllm:inter_token_latency_seconds": "From one step's tokens to the next's.",
            "vllm:time_per_output_token_seconds": _OLDER_NAME,
        }
        self._next_token = BatchHistogram(names, labels, _NEXT_TOKEN)
        registry.register(self._next_token)
        self._mean_token = histogram(
            "request_time_per_output_token_seconds",
            "A sequence's mean time for each token after its first.",
            _NEXT_TOKEN,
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
        self._longest_reply = histogram(
            "request_max_num_generation_tokens", "Tokens of a request's longest reply.", lengths
        )
        self._replies: dict[int, _Replies] = {}
        """By the identity of the context, which the sequences of one request share."""
        self.watch(llm)

    def watch(self, llm: AsyncLLM | None) -> None:
        """The model has been loaded again, or with None unloaded. The totals go on."""
        self._engine = llm and _EngineCollector(llm, self._labels)
        if llm:
            llm.observe(self._observe)

    def collect(self) -> Iterator[Metric]:
        yield from self._engine.collect() if self._engine else ()
        yield from self._registry.collect()

    def _observe(self, activity: Activity) -> None:
        """It runs on the engine's thread."""
        if activity.prompt_tokens:
            self._prompt_tokens.inc(activity.prompt_tokens)
        if activity.generated_tokens:
            self._generation_tokens.inc(activity.generated_tokens)
        for seconds in activity.first_token_latencies:
            self._first_token(seconds)
        if activity.token_gaps:
            self._next_token.observe(activity.token_gaps)
        if self._adapters is not None:
            self._adapters.observe(activity)
        for record in activity.arrived:
            self._replies.setdefault(id(record.context), _Replies()).unfinished += 1
        for record in activity.ended:
            self._observe_request(record)
            self._ended[record.finish_reason].inc()
            if record.finish_reason in ("stop", "length"):
                self._observe_whole(record)

    def _observe_whole(self, record: SequenceRecord) -> None:
        self._prompt_length(record.num_prompt_tokens)
        self._reply_length(record.num_generated_tokens)
        phases = durations(record)
        for phase, seconds in phases.items():
            self._phases[phase](seconds)
        # A reply that comes in one piece, as a beam does, has no time between its tokens.
        if record.num_generated_tokens > 1 and phases["decode"]:
            self._mean_token(phases["decode"] / (record.num_generated_tokens - 1))

    def _observe_request(self, record: SequenceRecord) -> None:
        replies = self._replies.get(id(record.context))
        if replies is None:  # It arrived before these metrics were observing.
            return
        replies.unfinished -= 1
        replies.longest = max(replies.longest, record.num_generated_tokens)
        if not replies.unfinished:
            del self._replies[id(record.context)]
            if record.finish_reason in ("stop", "length"):
                self._longest_reply(replies.longest)


@dataclass(slots=True)
class _Replies:
    unfinished: int = 0
    longest: int = 0


class _AdapterCollector(Collector):
    """The adapters in use, for gateways that send a request where its adapter is loaded."""

    def __init__(self, max_loras: int, labels: Mapping[str, str]) -> None:
        self._max_loras, self._labels = max_loras, labels
        self._unfinished: dict[int, SequenceRecord] = {}

    def observe(self, activity: Activity) -> None:
        self._unfinished.update({id(each): each for each in activity.arrived if each.lora_name})
        for record in activity.ended:
            self._unfinished.pop(id(record), None)

    def collect(self) -> Iterator[Metric]:
        running, waiting = set[str](), set[str]()
        for record in self._unfinished.copy().values():  # The engine's thread may change it.
            (waiting if record.first_token_at is None else running).add(record.lora_name or "")
        labels = {
            **self._labels,
            "max_lora": str(self._max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        text = "The adapters of unfinished sequences, as labels. The value is the current time."
        family = GaugeMetricFamily("vllm:lora_requests_info", text, labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        yield family


class _EngineCollector(Collector):
    def __init__(self, llm: AsyncLLM, labels: Mapping[str, str]) -> None:
        self._llm = llm
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        if isinstance(llm := self._llm, MultiprocessLLM):
            families = ProcessCollector(pid=lambda: llm.engine_pid, registry=None).collect()
            yield from (family for family in families if family.name in _SUMMED_OVER_PROCESSES)
        stats, cache = self._llm.stats(), self._llm.config.scheduler
        yield self._gauge("num_requests_running", "Sequences in the batch.", stats.num_running)
        yield self._gauge("num_requests_waiting", "Sequences in the queue.", stats.num_waiting)
        yield self._gauge("kv_cache_usage_perc", "Blocks in use, from 0 to 1.", cache_usage(stats))
        yield self._gauge("gpu_cache_usage_perc", _OLDER_NAME, cache_usage(stats))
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
            ("gpu_prefix_cache_queries", _OLDER_NAME, stats.prefix_cache_queries),
            ("gpu_prefix_cache_hits", _OLDER_NAME, stats.prefix_cache_hits),
        ]
        if self._llm.args.kv_transfer_config is not None:
            loaded = stats.num_transferred_tokens
            totals.append(("external_prefix_cache_hits", "Tokens from a connector.", loaded))
        if self._llm.config.scheduler.media is not None:
            text = "Images, tiles of them or stretches of sound that the tower has encoded."
            totals.append(("encoded_media", text, stats.num_encoded_media))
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
        if self._llm.args.data_parallel_size > 1:
            names, values = list(self._labels), list(self._labels.values())
            alive = GaugeMetricFamily("tokenmill:replicas", "Replicas that live.", labels=names)
            alive.add_metric(values, stats.num_replicas)
            restarts = CounterMetricFamily(
                "tokenmill:replica_restarts", "Replicas that were started again.", labels=names
            )
            restarts.add_metric(values, stats.num_replica_restarts)
            yield from (alive, restarts)

    def _gauge(self, name: str, text: str, value: float, **more: str) -> Metric:
        labels = {**self._labels, **more}
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
