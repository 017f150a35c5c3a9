"""The one scheduling rule: each step gives requests a span of their uncomputed positions.

A prefill is a long span, or several. A decode is a span of one position, plus one for each draft
token. A prefix cache hit advances the cursor. A preemption frees the request's blocks and returns
it to the waiting queue.

Running requests come first, in queue order. Each gets at least one position in every step, unless
it must wait for a plan in flight, or the step already has one pipeline stage's share of requests.
When blocks run out, the last is preempted. Waiting requests are then admitted, in the same order,
into what is left. One of high priority goes to the front of the queue but preempts nobody: as in
vLLM, work is thrown away only when memory forces it.
"""

import bisect
import dataclasses
import itertools
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from tokenmill.config.sections import SchedulerConfig
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.errors import InvalidRequestError
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.messages.step import Admission, Span, StepPlan, StepResult
from tokenmill.scheduler.cache import KVCacheManager, held_blocks
from tokenmill.scheduler.slots import AdapterSlots
from tokenmill.scheduler.state import QueueKey, RequestState, Run
from tokenmill.scheduler.transfers import Transfers
from tokenmill.scheduler.waiting import WaitingQueue

_NO_POSITIONS = range(0)


@dataclass(slots=True)
class _Step:
    """The plan that is being built, and what is left of its budget."""

    tokens: int
    logit_rows: int
    sampling_seqs: int
    """How many more requests may sample, so that requests spread over the pipeline stages."""
    spans: list[Span] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)


class Scheduler:
    """Run the plans of `schedule` in order, and `commit` them in order. `add` and `abort` may come
    at any time.

    Every plan must be run, even if its requests are aborted meanwhile: the blocks that it fills
    enter the prefix cache when it is made, so that requests which arrive together share them.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        connector: SchedulerConnector | None = None,
        totals: Counter[str] | None = None,
    ) -> None:
        """`totals` receives the statistics, for a caller that keeps them across schedulers."""
        self._config = config
        self._totals = Counter[str]() if totals is None else totals
        limits = config.limits
        # No more may run than can each have a position and a row of logits.
        self._max_running = min(
            limits.max_num_seqs, limits.max_num_batched_tokens, limits.max_logit_rows
        )
        self._long_after = config.rules.long_after or 2**31
        self._cache = KVCacheManager(config)
        self._slots = AdapterSlots(config.num_adapter_slots)
        self._transfers = connector and Transfers(config, self._cache, connector, self._totals)
        self._states: dict[RequestId, RequestState] = {}
        self._waiting = WaitingQueue()
        self._running: list[RequestState] = []
        """Sorted by queue key."""
        self._runs: dict[RequestId, Run] = {}
        self._in_flight: deque[list[Run]] = deque()
        self._releases: list[RequestId] = []
        """Requests that the workers still hold and must drop in the next plan."""
        self._arrivals = itertools.count()

    @property
    def has_work(self) -> bool:
        transferring = self._transfers and self._transfers.has_work
        return bool(self._states or self._releases or self._in_flight or transferring)

    def stats(self) -> EngineStats:
        totals = self._totals
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._states) - len(self._running),
            num_free_blocks=self._cache.pool.num_free,
            num_blocks=self._config.num_blocks,
            num_preemptions=totals["preemptions"],
            prefix_cache_queries=totals["queries"],
            prefix_cache_hits=totals["hits"],
            num_transferred_tokens=totals["loaded"],
            num_drafts=totals["drafts"],
            num_draft_tokens=totals["drafted"],
            num_accepted_tokens=totals["accepted"],
            num_computed_prompt_tokens=totals["prompt"],
        )

    def add(self, request: EngineRequest, is_constrained: bool = False) -> None:
        """Queue a request. One that can never fit is refused, since it would block the queue."""
        config, prompt = self._config, request.prompt
        longest = config.max_request_len
        if not prompt:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if len(prompt) + request.max_tokens > longest:
            raise InvalidRequestError(
                f"{len(prompt)} prompt tokens and max_tokens={request.max_tokens} are more than "
                f"the {longest} tokens that the KV cache can hold"
            )
        if request.adapter and not config.num_adapter_slots:
            raise InvalidRequestError("adapters need enable_lora=True", "lora_request")
        state = RequestState(
            request,
            QueueKey(request.priority if config.policy == "priority" else 0, next(self._arrivals)),
            # Cuts only the last token of a prompt with no reply, whose logits nobody reads.
            tokens=list(prompt if config.pools else prompt[: longest - 1]),
            needs_last_token=is_constrained or request.sampling.penalizes,
            uses_long_rope=len(prompt) > self._long_after,
        )
        self._states[request.id] = state
        self._waiting.push(state)

    def abort(self, request_id: RequestId) -> None:
        """Drop a request, which then has no further output. An unknown id is ignored."""
        state = self._states.pop(request_id, None)
        if state and request_id in self._runs:
            self._release(state)
        elif state and state in self._waiting:
            self._waiting.remove(state)
        elif self._transfers:
            self._transfers.forget(request_id)

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        """No plan may be in flight."""
        while recompute_running and self._running:
            self._preempt(self._running[-1])
        for run in self._runs.values():
            run.publishes = False
        if self._transfers:
            self._transfers.discard_loads()
        self._cache.pool.forget_all()

    def schedule(self) -> StepPlan | None:
        """The next plan. None if a plan in flight must be committed first."""
        if self._in_flight and not self._may_plan_another():
            return None
        config, limits = self._config, self._config.limits
        share = -(-min(len(self._states), self._max_running) // config.num_stages)
        step = _Step(limits.max_num_batched_tokens, limits.max_logit_rows, share)
        preemptions = self._totals["preemptions"]
        # Victims leave from the end of the list, which this loop has not reached.
        for index, state in enumerate(self._running, 1):
            run = self._runs[state.request.id]
            if step.sampling_seqs and not (
                run.cursor >= len(state.tokens) and self._must_wait(state, run)
            ):
                self._schedule_span(state, run, step, spare=len(self._running) - index)
        if self._totals["preemptions"] == preemptions:
            while self._waiting and step.tokens and step.logit_rows and step.sampling_seqs:
                if not self._admit(self._waiting.first(), step):
                    break

        transfers = self._transfers.take_new() if self._transfers else ()
        if self._in_flight and not (step.spans or transfers):
            return None
        releases = tuple(self._releases)
        self._releases.clear()
        self._in_flight.append(step.runs)
        return StepPlan(
            releases,
            self._slots.take_loads(),
            tuple(step.admissions),
            self._cache.end_plan(),
            tuple(step.spans),
            None,
            transfers,
        )

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Apply the oldest plan's result. Each request that sampled or finished has an output.

        A KV producer's last output is delayed until its blocks have been saved.
        """
        outputs = []
        runs = self._in_flight.popleft()
        for span, run, outcome in zip(plan.spans, runs, result.spans, strict=True):
            if self._runs.get(span.request_id) is not run:  # No longer in the batch.
                continue
            state = self._states[span.request_id]
            run.num_output_placeholders -= span.samples
            run.drafts = outcome.drafts
            if span.start < (prompt_length := len(state.request.prompt)):
                self._totals["prompt"] += min(span.end, prompt_length) - span.start
            if span.drafts:
                accepted = len(outcome.token_ids) - 1
                run.cursor -= len(span.drafts) - accepted
                self._totals.update(drafts=1, drafted=len(span.drafts), accepted=accepted)
            output = state.record(span, outcome)
            if output is None:
                continue
            if output.finish_reason:
                del self._states[span.request_id]
                self._release(state)
                if self._transfers and self._transfers.holds_back(output):
                    continue
            elif len(state.tokens) > self._long_after and not state.uses_long_rope:
                self._release(state)
                state.switch_to_long_rope()
                self._waiting.push(state)
            outputs.append(output)
        if result.kv_connector_output and self._transfers:
            ready, held = self._transfers.record(result.kv_connector_output)
            for state in ready:
                self._waiting.push(state)
            outputs += held
        return outputs

    def _may_plan_another(self) -> bool:
        if len(self._in_flight) == self._config.max_plans_in_flight:
            return False
        # With async scheduling, a request that needs its last token would miss every other step.
        return not self._config.runs_ahead or not any(
            state.needs_last_token and self._runs[state.request.id].num_output_placeholders
            for state in self._running
        )

    def _must_wait(self, state: RequestState, run: Run) -> bool:
        """Whether a request whose known tokens are all scheduled must skip this step."""
        request = state.request
        is_ending = len(state.tokens) + 1 >= len(request.prompt) + request.max_tokens
        return is_ending or not self._config.runs_ahead

    def _schedule_span(self, state: RequestState, run: Run, step: _Step, spare: int) -> None:
        """Schedule the longest span that leaves a token and a logit row for `spare` others."""
        request, start, length = (
            state.request,
            run.cursor,
            len(state.tokens) + run.num_output_placeholders,
        )
        end = min(length, start + step.tokens - spare)
        scored = _NO_POSITIONS
        if unscored := run.unscored:
            end = min(end, unscored.start + step.logit_rows - spare)
            scored = range(unscored.start, min(end, unscored.stop)) or _NO_POSITIONS
        if end + len(run.drafts) > run.capacity and not self._make_room(state, run, end):
            return
        drafts = run.drafts and self._fit_drafts(state, run, step, spare)
        samples = end == length and (request.max_tokens > 0 or self._config.pools)
        end += len(drafts)
        new_blocks = self._cache.grow(state, run, end) if end > run.capacity else ()
        new_tokens = tuple(state.tokens[run.num_sent :])
        run.num_sent += len(new_tokens)
        run.cursor, run.drafts = end, ()
        run.num_output_placeholders += samples
        if scored:
            run.unscored = unscored[len(scored) :]
        if min(end, len(state.tokens)) // self._config.block_size > run.num_published:
            filled = self._cache.publish(state, run)
            if self._transfers:
                self._transfers.save(state, filled)

        step.tokens -= end - start
        step.logit_rows -= len(scored) + samples + len(drafts)
        step.sampling_seqs -= samples
        step.runs.append(run)
        step.spans.append(
            Span(request.id, start, end, new_blocks, scored, samples, new_tokens, drafts)
        )

    def _fit_drafts(
        self, state: RequestState, run: Run, step: _Step, spare: int
    ) -> tuple[int, ...]:
        """The draft tokens that crowd out no other request, and that the reply has room for."""
        request, length = state.request, len(state.tokens)
        # Reserve rows for waiting requests, but at most half: they may be waiting for blocks.
        admissible = min(
            self._max_running - len(self._running), self._config.limits.max_logit_rows // 2
        )
        count = min(
            len(run.drafts),
            min(step.tokens, step.logit_rows) - spare - min(len(self._waiting), admissible) - 1,
            len(request.prompt) + request.max_tokens - length - 1,
            len(run.drafts) if state.uses_long_rope else self._long_after - length,
        )
        if length + count > run.capacity:
            missing = self._cache.count_missing_blocks(state, run, length + count)
            if missing + spare * len(run.tables) > self._cache.pool.num_free:
                count = run.capacity - length
        return run.drafts[: max(0, count)]

    def _admit(self, state: RequestState, step: _Step) -> bool:
        """Start the first waiting request, or a KV load for it. False if there is no room."""
        config, cache, request = self._config, self._cache, state.request
        num_loading = self._transfers.num_waiters if self._transfers else 0
        if (
            len(self._running) + num_loading >= self._max_running
            or not self._slots.has_room_for(request.adapter)
            or (config.rules.whole_prompts and len(state.tokens) > step.tokens)
        ):
            return False
        hits = cache.find_hits(state)
        held = held_blocks(hits)
        # A spare block for each table avoids preemption for a block's worth of steps.
        # A request alone needs no margin, and fits once the loads under way have ended.
        margin = (len(self._running) + 1) * len(hits) if self._running else 0
        room = cache.pool.num_free - cache.pool.count_free(held) - margin
        if config.most_blocks(len(state.tokens)) - len(held) > room:
            return False
        self._waiting.remove(state)
        if self._transfers and self._transfers.load_for(state, hits, room):
            return True

        run = self._runs[request.id] = cache.start(state, hits)
        bisect.insort(self._running, state, key=_queue_key)
        if state.scheduled_at is None:
            state.scheduled_at, state.num_cached_tokens = time.monotonic(), run.cursor
            if config.enable_prefix_caching:
                self._totals.update(queries=len(state.tokens), hits=run.cursor)
        slot = self._slots.hold(request.adapter)
        if slot is not None:
            request = dataclasses.replace(request, adapter=None)
        reply = tuple(state.tokens[len(request.prompt) :])
        step.admissions.append(Admission(request, reply, slot, state.uses_long_rope))
        self._schedule_span(state, run, step, spare=0)
        return True

    def _make_room(self, state: RequestState, run: Run, end: int) -> bool:
        """Preempt until a running request can grow. False if it was itself preempted."""
        self._cache.slide(run)
        while self._cache.count_missing_blocks(state, run, end) > self._cache.pool.num_free:
            victim = self._running[-1]
            self._preempt(victim)
            if victim is state:
                return False
        return True

    def _preempt(self, state: RequestState) -> None:
        self._release(state)
        self._waiting.push(state)
        self._totals["preemptions"] += 1

    def _release(self, state: RequestState) -> None:
        """Take a running request out of the batch. Its results in flight will be ignored."""
        del self._running[bisect.bisect_left(self._running, state.queue_key, key=_queue_key)]
        self._cache.release(self._runs.pop(state.request.id).tables)
        self._slots.release(state.request.adapter)
        self._releases.append(state.request.id)


def _queue_key(state: RequestState) -> QueueKey:
    return state.queue_key
