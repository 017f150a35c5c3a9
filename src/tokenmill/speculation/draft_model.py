"""Drafts from a smaller model, which samples with the request's own settings and noise.

The model has a worker and a paged cache of its own. It computes a sequence only once it is asked
for a draft, so it costs nothing while speculation is not worthwhile.
"""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tokenmill.config.sections import BLOCK_SIZE, CacheRules, StepLimits
from tokenmill.messages.control import Control, Reset
from tokenmill.messages.request import EngineRequest, RequestId, Sampling
from tokenmill.messages.step import (
    Admission,
    Span,
    Spans,
    StateMoves,
    StateSlot,
    StepPlan,
    StepResult,
)
from tokenmill.messages.transfer import BlockId
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import MODEL_PRIORS, Context, Proposal, graded

_NORMAL_LAG = 2
"""After a step that accepts every draft, the cache lacks the last draft and the bonus token."""


class DraftWorker(Protocol):
    def execute(self, plan: StepPlan) -> StepResult: ...

    def control(self, message: Control) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class _Sequence:
    num_sent: int
    """How many verified tokens the worker knows of."""
    uses_long_rope: bool
    num_verified: int = 0
    """How many of them are in the cache."""
    proposed: list[int] = field(default_factory=list)
    """The tokens in the cache after those."""
    blocks: list[BlockId] = field(default_factory=list)
    states: dict[int, StateSlot] = field(default_factory=dict)
    """By position: any recurrent state after the verified tokens, and after each proposed one."""


class DraftModelProposer:
    priors = MODEL_PRIORS
    runs_on_device = True

    def __init__(
        self, worker: DraftWorker, limits: StepLimits, num_blocks: int, rules: CacheRules
    ) -> None:
        self._long_after = rules.long_after or math.inf
        self._is_recurrent = rules.is_recurrent
        self._worker = worker
        self._limits = limits
        self._num_blocks = num_blocks
        self._sequences: dict[RequestId, _Sequence] = {}
        self._released: list[RequestId] = []
        self._free_blocks: list[BlockId] = []
        self._num_touched = 0
        self._free_slots: list[StateSlot] = []
        self._read_slots: list[StateSlot] = []
        """Free once the spans that start from them have run."""
        self._costs = StepCosts()
        self.reset()
        self._measure()

    def propose(self, contexts: Sequence[Context]) -> list[Proposal | None]:
        proposals: dict[RequestId, Proposal] = {}
        behind = [context for context in contexts if self._fits(context)]
        while behind:
            admissions: list[Admission] = []
            spans: list[Span] = []
            budget = self._limits.max_num_batched_tokens
            while behind and budget:
                span = self._next_span(behind[-1], budget, admissions)
                if span is None or span.samples:
                    behind.pop()
                if span:
                    spans.append(span)
                    budget -= span.end - span.start
            for request_id, scores in self._run(admissions, spans).scores.items():
                for token, logprob, *_ in scores:
                    proposals[request_id] = graded(token, logprob)
        return [proposals.get(context.request.id) for context in contexts]

    def round_cost(self, count: int) -> float:
        return self._costs(count)

    def catch_up_cost(self, context: Context) -> float:
        if not self._fits(context):
            return math.inf
        sequence = self._sequences.get(context.request.id)
        cached = sequence.num_verified + len(sequence.proposed) if sequence else 0
        behind = len(context.tokens) - cached
        return self._costs(behind) if behind > _NORMAL_LAG else 0.0

    def release(self, request_id: RequestId) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._free_blocks += sequence.blocks
            self._free_slots += sequence.states.values()
            self._released.append(request_id)

    def reset(self) -> None:
        self._sequences.clear()
        self._released.clear()
        self._free_blocks.clear()
        self._num_touched = 0
        self._free_slots = [StateSlot(i) for i in reversed(range(self._limits.num_state_slots))]
        self._read_slots.clear()
        self._worker.control(Reset())

    def close(self) -> None:
        self._worker.close()

    def _measure(self) -> None:
        """Time a short prompt and a few tokens, so that the first decision has costs to go by."""
        context = Context(EngineRequest(RequestId(0), (0,) * 24, 8, Sampling(temperature=0)), [])
        context.tokens += context.request.prompt
        for _ in range(4):
            self.propose([context])
            context.tokens.append(0)
        self.reset()

    def _fits(self, context: Context) -> bool:
        return len(context.tokens) + len(context.proposals) <= self._limits.max_model_len

    def _next_span(self, context: Context, budget: int, admissions: list[Admission]) -> Span | None:
        """A span of the uncached tokens, within the budget. None if too little memory is free."""
        request, tokens = context.request, context.tokens
        drafts = [proposal.token for proposal in context.proposals]
        length = len(tokens) + len(drafts)
        uses_long_rope = len(tokens) > self._long_after
        sequence = self._sequences.get(request.id)
        if sequence is None or sequence.uses_long_rope != uses_long_rope:
            self.release(request.id)
            sequence = _Sequence(len(tokens), uses_long_rope)
        start = sequence.num_verified
        wanted = tokens[start : start + len(sequence.proposed)] + drafts
        for held, token in zip(sequence.proposed, wanted, strict=False):
            if held != token:
                break
            start += 1
        start = min(start, length - 1)
        end = min(length, start + budget)
        kept = range(min(end, len(tokens)), end + 1)
        if self._is_recurrent and len(kept) > len(self._free_slots) + len(sequence.states):
            return None
        new_blocks = self._grow(sequence, length)
        if new_blocks is None:
            return None
        if request.id not in self._sequences:
            self._sequences[request.id] = sequence
            own = dataclasses.replace(request, logprobs=0, prompt_logprobs=None, media=())
            admissions.append(
                Admission(own, tuple(tokens[len(request.prompt) :]), None, uses_long_rope)
            )

        new_tokens = tuple(tokens[sequence.num_sent :])
        sequence.num_sent, sequence.num_verified = len(tokens), min(end, len(tokens))
        sequence.proposed = drafts[: end - sequence.num_verified]
        proposed = tuple(sequence.proposed)
        moves = self._move_states(sequence, start, kept) if self._is_recurrent else None
        return Span(
            request.id, start, end, new_blocks, range(0), end == length, new_tokens, proposed, moves
        )

    def _move_states(self, sequence: _Sequence, start: int, kept: range) -> StateMoves:
        """Keep the states at these positions, from any of which the next span may start."""
        states = sequence.states
        source = states.get(start)
        stale = [states.pop(at) for at in list(states) if at not in kept or at > start]
        targets = {at: (stale or self._free_slots).pop() for at in kept if at > start}
        states.update(targets)
        self._read_slots += stale
        return StateMoves(source, tuple(targets.items()))

    def _grow(self, sequence: _Sequence, length: int) -> tuple[tuple[BlockId, ...], ...] | None:
        """Allocate blocks for `length` tokens. Those that leave a sliding window are not freed."""
        groups = self._limits.num_groups
        missing = max(0, -(-length // BLOCK_SIZE) * groups - len(sequence.blocks))
        untouched = max(0, missing - len(self._free_blocks))
        if self._num_touched + untouched > self._num_blocks:
            return None
        self._free_blocks += map(BlockId, range(self._num_touched, self._num_touched + untouched))
        self._num_touched += untouched
        new = [self._free_blocks.pop() for _ in range(missing)]
        sequence.blocks += new
        return tuple(tuple(new[group::groups]) for group in range(groups)) if new else ()

    def _run(self, admissions: Sequence[Admission], spans: list[Span]) -> StepResult:
        plan = StepPlan(tuple(self._released), admissions=tuple(admissions), spans=Spans(spans))
        self._released.clear()
        started = time.perf_counter()
        result = self._worker.execute(plan)
        self._free_slots += self._read_slots
        self._read_slots.clear()
        if spans:
            self._costs.record(plan.spans.num_tokens, time.perf_counter() - started)
        return result
