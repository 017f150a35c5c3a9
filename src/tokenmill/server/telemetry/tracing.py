"""One OpenTelemetry span per sequence, under vLLM's names. Needs the `otel` extra."""

import os
import time
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenmill.errors import ConfigError
from tokenmill.frontend.runtime.observation import Activity, SequenceRecord
from tokenmill.server.http.context import current_request
from tokenmill.server.telemetry.metrics import durations
from tokenmill.version import __version__

_PHASE_NAMES = {"total": "e2e", "queue": "time_in_queue"}
_EXPORT_SECONDS = 3
"""Also how long a collector that is down can delay the exit."""


class Tracer:
    """Spans are made when their sequence ends, and sent in batches by another thread."""

    def __init__(self, endpoint: str) -> None:
        exporter = OTLPSpanExporter(_traces_url(endpoint), timeout=_EXPORT_SECONDS)
        service = os.environ.get("OTEL_SERVICE_NAME") or "tokenmill"
        resource = Resource.create({"service.name": service, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tokenmill", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def observe(self, model_name: str, activity: Activity) -> None:
        for record in activity.ended:
            request = record.context.get(current_request)
            parent = self._propagator.extract(request.trace_headers if request else {}, Context())
            now = time.time_ns()
            span = self._tracer.start_span(
                "llm_request",
                parent,
                SpanKind.SERVER,
                start_time=now - int((time.monotonic() - record.arrived_at) * 1e9),
            )
            span.set_attribute("gen_ai.request.id", request.id if request else record.request_id)
            span.set_attribute("gen_ai.response.model", model_name)
            span.set_attribute("gen_ai.response.finish_reasons", [record.finish_reason])
            for name, value in _numbers(record).items():
                if value is not None:
                    span.set_attribute(f"gen_ai.{name}", value)
            if record.finish_reason == "error":
                span.set_status(StatusCode.ERROR)
            span.end(now)

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()


def _numbers(record: SequenceRecord) -> dict[str, float | None]:
    numbers: dict[str, float | None] = {
        "usage.prompt_tokens": record.num_prompt_tokens,
        "usage.completion_tokens": record.num_generated_tokens,
    }
    for phase, seconds in durations(record).items():
        numbers["latency." + _PHASE_NAMES.get(phase, f"time_in_model_{phase}")] = seconds
    if record.first_token_at is not None:
        numbers["latency.time_to_first_token"] = record.first_token_at - record.arrived_at
    if record.params is not None:
        for name in ("max_tokens", "n", "temperature", "top_p"):
            numbers[f"request.{name}"] = getattr(record.params, name)
    return numbers


def _traces_url(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http:
        raise ConfigError(
            "--otlp-traces-endpoint must be an OTLP/HTTP URL, such as http://localhost:4318; "
            "gRPC is not supported"
        )
    return endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
