"""Keeps the requests of one replica, plans its steps, and applies their results."""

from collections import Counter, deque
from collections.abc import Mapping

from tokenmill.config.sections import SchedulerConfig
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.errors import InvalidRequestError
from tokenmill.messages.media import cache_keys
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.messages.scores import ScoreBuffer
from tokenmill.messages.step import Span, StepPlan, StepResult
from tokenmill.scheduler.cache import KVCacheManager
from tokenmill.scheduler.planner import StepPlanner
from tokenmill.scheduler.running import RunningBatch
from tokenmill.scheduler.state import RequestState, Run
from tokenmill.scheduler.transfers import Transfers
from tokenmill.scheduler.waiting import WaitingQueue

_MOST_QUANTUM = 16
"""So many choices of one prompt start together, while its blocks are sure to be cached."""
_LEAST_QUANTA = 8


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
        self._waiting = WaitingQueue(min(_MOST_QUANTUM, -(-config.max_running // _LEAST_QUANTA)))
        self._cache = KVCacheManager(config)
        self._transfers = (
            Transfers(config, self._cache, connector, self._totals) if connector else None
        )
        self._batch = RunningBatch(
            config, self._waiting, self._cache, self._transfers, self._totals
        )
        self._states: dict[RequestId, RequestState] = {}
        self._in_flight: deque[Mapping[RequestId, Run]] = deque()
        self._holds_plans = config.speculates and config.runs_ahead
        """See `StepResult.holds_plans`. Drafts are assumed to pay until a result says otherwise."""

    @property
    def has_work(self) -> bool:
        transferring = self._transfers and self._transfers.has_work
        return bool(self._states or self._batch.releases or self._in_flight or transferring)

    @property
    def has_running(self) -> bool:
        return bool(self._batch.states)

    def stats(self) -> EngineStats:
        totals, states = self._totals, self._cache.states
        return EngineStats(
            num_running=len(self._batch.states),
            num_waiting=len(self._states) - len(self._batch.states),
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
            num_state_slots=states.pool.num_blocks if states else 0,
            num_free_state_slots=states.pool.num_free if states else 0,
            num_encoded_media=totals["encoded"],
        )

    def add(self, request: EngineRequest) -> None:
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
        keys = cache_keys(prompt, request.media)
        # Cuts only the last token of a prompt with no reply, whose logits nobody reads.
        del keys[longest if config.pools else longest - 1 :]
        if request.media and not config.media:
            raise InvalidRequestError("this model takes only text", "prompt")
        if request.media and request.media[-1].end > len(keys):
            raise InvalidRequestError("the prompt's last image does not fit the KV cache", "prompt")
        keys += request.reply
        state = RequestState(
            request,
            *self._waiting.join(request, request.priority if config.policy == "priority" else 0),
            tokens=keys,
            max_length=len(prompt) + request.max_tokens,
            may_run_ahead=config.runs_ahead,
            uses_long_rope=len(prompt) + len(request.reply) > self._config.long_after,
        )
        if request.logprobs is not None and request.stream_interval > 1:
            state.unreported_scores = ScoreBuffer()
        self._states[request.id] = state
        self._waiting.push(state)

    def abort(self, request_id: RequestId) -> None:
        """Drop a request, which then has no further output. An unknown id is ignored."""
        state = self._states.pop(request_id, None)
        if state:
            self._waiting.leave(state)
        if state and request_id in self._batch.runs:
            self._batch.release(state)
        elif state and state in self._waiting:
            self._waiting.remove(state)
        elif self._transfers:
            self._transfers.forget(request_id)

    def set_paused(self, request_id: RequestId, is_paused: bool) -> None:
        """Keep a request out of the plans, from one of its outputs until further notice."""
        self._states[request_id].is_paused = is_paused

    def set_may_run_ahead(self, request_id: RequestId, may_run_ahead: bool) -> None:
        self._states[request_id].may_run_ahead = may_run_ahead and self._config.runs_ahead

    def drafts_of(self, request_id: RequestId) -> tuple[int, ...]:
        """The span after the request's latest output verifies some leading part of these tokens."""
        if (run := self._batch.runs.get(request_id)) is None:
            return ()
        return run.drafts_in_flight if run.num_output_placeholders else run.drafts

    def reset_prefix_cache(self, recompute_running: bool) -> None:
        """No plan may be in flight."""
        while recompute_running and self._batch.states:
            self._batch.preempt(self._batch.states[-1])
        for state in self._states.values() if recompute_running else ():
            state.forget_prompt_scores()
        for run in self._batch.runs.values():
            run.publishes = False
        if self._transfers:
            self._transfers.discard_loads()
        if self._batch.media:
            self._batch.media.forget_all()
        self._cache.forget_all()

    def schedule(self) -> StepPlan | None:
        """The next plan. None if a plan in flight must be committed first."""
        if len(self._in_flight) >= (1 if self._holds_plans else self._config.max_plans_in_flight):
            return None
        self._relieve_starvation()
        batch = self._batch
        step = StepPlanner(self._config, self._waiting, batch, self._transfers, len(self._states))
        step.fill()
        transfers = self._transfers.take_new() if self._transfers else ()
        if self._in_flight and not (step.spans or step.admissions or transfers):
            return None
        releases = tuple(batch.releases)
        batch.releases.clear()
        self._in_flight.append(step.runs)
        return StepPlan(
            releases,
            batch.slots.take_loads(),
            tuple(step.admissions),
            self._cache.end_plan(),
            step.spans,
            False,
            transfers,
            *(batch.media.end_plan(batch.begun_media()) if batch.media else ((), ())),
        )

    def schedule_transfers(self) -> StepPlan | None:
        """A plan that only lets a connector go on. None once it has nothing left to do."""
        if not (self._transfers and self._transfers.has_work):
            return None
        self._in_flight.append({})
        return StepPlan(transfers=self._transfers.take_new())

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Apply the oldest plan's result. Each request that sampled or finished has an output, as
        far as its `stream_interval` lets it.

        A KV producer's last output is delayed until its blocks have been saved.
        """
        planned, running, spans = self._in_flight.popleft(), self._batch.runs, plan.spans
        if spans:
            self._holds_plans = result.holds_plans and self._config.runs_ahead
        outputs: list[EngineOutput] = []
        rest: list[tuple[Span, tuple[int, ...]]] = []
        states, scores, long_after = self._states, result.scores, self._config.long_after
        for index, request_id in enumerate(spans.request_ids):
            if (run := running.get(request_id)) is not planned[request_id] or run is None:
                continue  # No longer in the batch.
            state, token_ids = states[request_id], result.token_ids[index]
            request, length = state.request, len(state.tokens) + 1
            if (
                not token_ids
                or token_ids[0] in request.stop_token_ids
                or length == state.max_length
                or length == long_after + 1
                or request_id in result.drafts
            ):
                rest.append((spans.decode(index), token_ids))
                continue
            # What `_commit_span` would do, for a reply that simply goes on.
            run.num_output_placeholders -= 1
            run.drafts = ()
            state.tokens += token_ids
            if state.num_unreported + 1 >= request.stream_interval:
                outputs.append(state.output(token_ids, scores.get(request_id, ())))
                continue
            state.num_unreported += 1
            if state.unreported_scores is not None:
                state.unreported_scores.add(scores[request_id])
        rest += zip(spans.others, result.token_ids[len(spans.request_ids) :], strict=True)
        for span, token_ids in rest:
            is_running = running.get(span.request_id) is planned[span.request_id]
            if is_running and (output := self._commit_span(span, token_ids, result)):
                outputs.append(output)
        if result.kv_connector_output and self._transfers:
            ready, held = self._transfers.record(result.kv_connector_output)
            for state in ready:
                self._waiting.push(state)
            outputs += held
        return outputs

    def _commit_span(
        self, span: Span, token_ids: tuple[int, ...], result: StepResult
    ) -> EngineOutput | None:
        state, run = self._states[span.request_id], self._batch.runs[span.request_id]
        run.num_output_placeholders -= span.samples
        if span.start < (prompt_length := len(state.request.prompt)):
            self._totals["prompt"] += min(span.end, prompt_length) - span.start
        if span.samples and not token_ids and not self._config.pools:
            self._take_back(state, run)
            return None
        if span.drafts:
            accepted = len(token_ids) - 1
            run.cursor, run.drafts_in_flight = run.cursor - len(span.drafts) + accepted, ()
            self._totals.update(drafts=1, drafted=len(span.drafts), accepted=accepted)
        # The first draft may be for a token that the plan in flight is sampling already.
        drafts = result.drafts.get(span.request_id, ())
        run.drafts = () if run.drafts_in_flight else drafts[run.num_output_placeholders :]
        output = state.record(span, token_ids, result)
        if span.drafts and run.slots and self._cache.states:
            # A draft after a stop token is accepted, but not kept.
            self._cache.states.accept(run.slots, len(state.tokens) - 1 - run.slots.position)
        if output and output.finish_reason:
            self._waiting.leave(self._states.pop(span.request_id))
            self._batch.release(state)
            if self._transfers and self._transfers.holds_back(output):
                return None
        elif output and len(state.tokens) > self._config.long_after and not state.uses_long_rope:
            self._batch.release(state)
            state.switch_to_long_rope()
            self._waiting.push(state)
        return output

    def _take_back(self, state: RequestState, run: Run) -> None:
        """A span's mask came too late, so its last position must be computed again."""
        if run.slots:  # Recurrent state cannot go back.
            self._batch.preempt(state)
        else:
            run.cursor, run.drafts, run.drafts_in_flight = len(state.tokens) - 1, (), ()

    def _relieve_starvation(self) -> None:
        """Whatever the policy, a group that is passed over for long gets one sequence through."""
        if group := self._waiting.find_starving():
            if group.num_running:
                self._batch.promote(next(s for s in self._batch.states if s.group is group))
            else:
                self._waiting.promote(group.waiting.first())
