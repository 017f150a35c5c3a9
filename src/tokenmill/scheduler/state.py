"""What the scheduler knows about one request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.messages.request import (
    FIRST_WEIGHT_VERSION,
    EngineOutput,
    EngineRequest,
    FinishReason,
    RequestId,
)
from tokenmill.messages.scores import ScoreBuffer, TokenScore
from tokenmill.messages.step import Span, StateSlot, StepResult
from tokenmill.messages.transfer import BlockHash, BlockId
from tokenmill.scheduler.blocks import child_hash, root_hash
from tokenmill.scheduler.heap import Heap


class QueueKey(NamedTuple):
    """A request's place in the queue, lowest first. No two are equal."""

    priority: float
    tier: int
    """How many whole quanta its group had running."""
    turn: int
    arrival: int


@dataclass(slots=True, eq=False)
class Group:
    """The unfinished sequences of one client request that have one priority."""

    name: tuple[RequestId, int]
    priority: int
    turn: int
    """When it arrived, or last used up a quantum."""
    last_epoch: int
    """The epoch of its latest span, or of its arrival."""
    waiting: "Heap[RequestState]" = field(default_factory=Heap)
    num_unfinished: int = 0
    num_running: int = 0
    num_started: int = 0
    estimate: "tuple[RequestState, float] | None" = None
    """The first sequence that waits, and the work that its prompt takes."""


@dataclass(slots=True, eq=False)
class BlockTable:
    """A request's blocks in one KV cache group, in order of position."""

    blocks: list[BlockId]
    first: int = 0
    """Blocks before this index have left the window, and are no longer held."""
    num_sent: int = 0
    """How many of the blocks have been sent to the workers."""
    branch_points: tuple[int, ...] = ()
    """In a table with a window: block counts at which other requests are likely to diverge."""


class Hit(NamedTuple):
    """The longest prefix of a request that is cached. Nothing of it is held yet."""

    tables: list[BlockTable]
    snapshot: StateSlot | None = None
    """The recurrent state at its end."""
    num_matched: int = 0
    """How many blocks would hit if there were a snapshot after each."""

    @property
    def num_blocks(self) -> int:
        return len(self.tables[0].blocks)

    @property
    def blocks(self) -> list[BlockId]:
        return [block for table in self.tables for block in table.blocks[table.first :]]


@dataclass(slots=True, eq=False)
class RunSlots:
    """A running request's slots of recurrent state. Each field holds a reference of its own."""

    own: StateSlot
    """The state goes here at the end of a span, unless it is to be kept."""
    source: StateSlot | None
    """Has the state at `position`."""
    position: int
    """Where the next span starts, as of the last plan that is complete."""
    points: set[int]
    """The positions at which to take snapshots."""
    latest: StateSlot | None = None
    """Has the state at `latest_position`, the end of a block. It is not published yet."""
    latest_position: int = 0
    drafted: list[StateSlot] = field(default_factory=list)
    """One for each draft token in flight."""


@dataclass(slots=True, eq=False)
class Run:
    """The state of a running request, from its admission until it finishes or is preempted."""

    tables: list[BlockTable]
    cursor: int
    """vLLM's `num_computed_tokens`. It includes the positions of the plans in flight."""
    num_sent: int
    """How many of the request's tokens the workers have."""
    num_published: int
    """How many leading blocks have been considered for the prefix cache."""
    unscored: range
    """Positions whose logits score a prompt token, and that no plan has covered yet."""
    capacity: int = 0
    """How many positions have a block in every table."""
    num_output_placeholders: int = 0
    """Tokens that plans in flight will sample, and that have not been committed yet."""
    drafts: tuple[int, ...] = ()
    """For its next span."""
    drafts_in_flight: tuple[int, ...] = ()
    publishes: bool = True
    """False once the prefix cache has been reset, since new blocks depend on stale ones."""
    slots: RunSlots | None = None
    awaits_media: bool = False
    """Whether its last turn got no span, since the step had no room for its next image."""


@dataclass(slots=True, eq=False)
class RequestState:
    request: EngineRequest
    group: Group
    arrival: int
    tokens: list[int]
    """The `cache_keys` of the prompt, then the reply so far."""
    max_length: int
    """Of the prompt and the reply together."""
    may_run_ahead: bool
    """Whether it may be in a plan while the plan before is still sampling its token."""
    uses_long_rope: bool = False
    is_paused: bool = False
    """Whether the mask for its next token is still being computed."""
    queue_key: QueueKey = QueueKey(0, 0, 0, 0)  # noqa: RUF009
    """As of its latest admission."""
    turn: int | None = None
    """Its group's, at its first admission. A preemption does not send it to the back."""
    is_overdue: bool = False
    """Whether it was starving, and now goes before all others."""
    was_looked_up: bool = False
    """Whether the connector has been asked for its prompt."""
    num_snapshot_lookups: int = 0
    num_cached_tokens: int = 0
    scheduled_at: float | None = None
    num_unreported: int = 0
    """How many of the latest tokens wait for the request's `stream_interval`."""
    unreported_scores: ScoreBuffer | None = None
    """Theirs, if the request has logprobs."""
    _prompt_scores: list[TokenScore] = field(default_factory=list)
    _hashes: list[BlockHash] = field(default_factory=list)

    @property
    def unscored(self) -> range:
        """Positions whose logits have yet to score a prompt token."""
        request = self.request
        if request.prompt_logprobs is None or len(self.tokens) > len(request.prompt):
            return range(0)
        return range(len(self._prompt_scores), len(request.prompt) - 1)

    def forget_prompt_scores(self) -> None:
        """Those of a prompt that is partly computed. It must not be running."""
        self._prompt_scores.clear()

    def switch_to_long_rope(self) -> None:
        """The long factors change every position's keys, so no earlier block can be reused."""
        self.uses_long_rope = True
        self._hashes.clear()

    def block_hashes(self, first: int, stop: int, block_size: int) -> Iterator[BlockHash]:
        """The hashes of the full blocks `first <= b < stop`. Each is computed once, on demand."""
        hashes = self._hashes
        for index in range(first, stop):
            while len(hashes) <= index:
                parent = hashes[-1] if hashes else self.parent_hash(0, block_size)
                start = len(hashes) * block_size
                hashes.append(child_hash(parent, self.tokens[start : start + block_size]))
            yield hashes[index]

    def parent_hash(self, index: int, block_size: int) -> BlockHash:
        """The hash of everything before block `index`."""
        if 0 < index <= len(self._hashes):
            return self._hashes[index - 1]
        if index:
            return next(self.block_hashes(index - 1, index, block_size))
        adapter = self.request.adapter
        return root_hash(
            self.request.cache_salt, adapter.digest if adapter else b"", self.uses_long_rope
        )

    def record(
        self, span: Span, token_ids: tuple[int, ...], result: StepResult
    ) -> EngineOutput | None:
        """Apply a span's result. None for a chunk that does not reach the last known token."""
        request, tokens = self.request, self.tokens
        scores = result.scores.get(request.id, ())
        self._prompt_scores += result.prompt_scores.get(request.id, ())
        if span.end < len(tokens):
            return None

        finish_reason: FinishReason | None = None if request.max_tokens else "length"
        for count, token in enumerate(token_ids, 1):
            tokens.append(token)
            if token in request.stop_token_ids:
                finish_reason = "stop"
            elif len(tokens) == self.max_length:
                finish_reason = "length"
            if finish_reason and count < len(token_ids):
                token_ids, scores = token_ids[:count], scores[:count]
                break

        if self.num_unreported:
            token_ids, scores = self._with_unreported(token_ids, scores)
        prompt_scores = tuple(self._prompt_scores)
        self._prompt_scores.clear()
        return EngineOutput(
            request.id,
            token_ids,
            scores,
            prompt_scores,
            self.num_cached_tokens,
            finish_reason,
            None,
            result.pooled.get(request.id),
            self.scheduled_at or 0.0,
        )

    def output(self, token_ids: tuple[int, ...], scores: Sequence[TokenScore]) -> EngineOutput:
        """For tokens that neither begin nor end the reply. This way skips a call of Python."""
        if self.num_unreported:
            token_ids, scores = self._with_unreported(token_ids, scores)
        return tuple.__new__(
            EngineOutput,
            (self.request.id, token_ids, scores, (), self.num_cached_tokens, None, None, None,
             self.scheduled_at or 0.0, False, FIRST_WEIGHT_VERSION),
        )  # fmt: skip

    def _with_unreported(
        self, token_ids: tuple[int, ...], scores: Sequence[TokenScore]
    ) -> tuple[tuple[int, ...], Sequence[TokenScore]]:
        """`token_ids` are among `tokens` already."""
        count, self.num_unreported = self.num_unreported + len(token_ids), 0
        if (buffer := self.unreported_scores) is not None:
            buffer.add(scores)
            scores = buffer.take()
        return tuple(self.tokens[-count:]), scores
