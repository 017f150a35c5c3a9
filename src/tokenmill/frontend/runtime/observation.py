"""Per-request statistics for metrics, logs and traces. Times are from `time.monotonic`."""

import contextvars
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.frontend.runtime.job import Job, Part
from tokenmill.frontend.types.outputs import FinishReason
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.messages.request import EngineOutput, EngineRequest, RequestId

_log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    """What is known of a request when it is submitted."""

    request_id: str
    params: SamplingParams | None
    context: contextvars.Context
    time: float


@dataclass(slots=True)
class SequenceRecord:
    """One choice of a request, or one text that is pooled. It is final once it has ended."""

    request_id: str
    index: int
    params: SamplingParams | None
    """None for pooling."""
    context: contextvars.Context
    """The caller's context variables."""
    arrived_at: float
    """Before the request was tokenized."""
    num_prompt_tokens: int
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    scheduled_at: float | None = None
    """This and the next two are None until the sequence's first output."""
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float = 0.0
    finish_reason: FinishReason = "error"
    """`error` too if the engine stopped first."""
    lora_name: str | None = None


@dataclass(slots=True)
class Activity:
    """What has happened since the previous report."""

    arrived: list[SequenceRecord] = field(default_factory=list)
    prompt_tokens: int = 0
    """A prompt counts, cached tokens and all, with its sequence's first output. A recording's
    later prompts count as they are queued."""
    generated_tokens: int = 0
    first_token_latencies: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)
    """Between two outputs of a sequence. With speculation, an output has several tokens."""
    ended: list[SequenceRecord] = field(default_factory=list)


class Tracker:
    """Keeps a record of each running sequence. It belongs to the engine's thread."""

    def __init__(self) -> None:
        self.observers: list[Callable[[Activity], None]] = []
        self._records: dict[RequestId, SequenceRecord] = {}
        self._activity: Activity | None = None

    @property
    def num_records(self) -> int:
        return len(self._records)

    def arrive(self, job: Job, arrival: Arrival) -> None:
        if not self.observers:
            return
        request_id, params, context, arrived_at = arrival
        activity = self._activity = self._activity or Activity()
        for index, part in enumerate(job.parts):
            length = len(part.sequence.prompt)
            record = SequenceRecord(request_id, index, params, context, arrived_at, length)
            record.lora_name = part.lora_request.name if part.lora_request else None
            self._records[part.sequence.id] = record
            activity.arrived.append(record)

    def advance(self, part: Part, output: EngineOutput, now: float) -> None:
        """`part` has just taken `output`."""
        record = self._records.get(output.request_id)
        if record is None:
            return
        activity = self._activity = self._activity or Activity()
        if record.last_token_at is None:
            record.scheduled_at, record.first_token_at = output.scheduled_at, now
            record.num_cached_tokens = output.num_cached_tokens
            activity.prompt_tokens += record.num_prompt_tokens
            activity.first_token_latencies.append(now - record.arrived_at)
        else:
            activity.token_gaps.append(now - record.last_token_at)
        record.last_token_at = now
        activity.generated_tokens += part.length - record.num_generated_tokens
        record.num_generated_tokens = part.length
        if part.finish_reason is not None:
            self.end(output.request_id, part.finish_reason)

    def follow(self, ended: RequestId, successor: EngineRequest) -> None:
        """A part that goes on in another sequence keeps its record, which sums their prompts."""
        if record := self._records.pop(ended, None):
            self._records[successor.id] = record
            record.num_prompt_tokens += len(successor.prompt)
            self._activity = self._activity or Activity()
            self._activity.prompt_tokens += len(successor.prompt)

    def end(self, sequence_id: RequestId, reason: FinishReason) -> None:
        if record := self._records.pop(sequence_id, None):
            record.ended_at, record.finish_reason = time.monotonic(), reason
            self._activity = self._activity or Activity()
            self._activity.ended.append(record)

    def end_all(self) -> None:
        for sequence_id in list(self._records):
            self.end(sequence_id, "error")

    def report(self) -> None:
        activity, self._activity = self._activity, None
        if activity is None:
            return
        for observer in self.observers:
            try:
                observer(activity)
            except Exception:  # A faulty observer must not stop the replies.
                _log.exception("An observer failed")
