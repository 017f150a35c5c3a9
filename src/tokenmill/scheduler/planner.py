"""The one scheduling rule: each step gives requests a span of their uncomputed positions.

A prefill is a long span, or several. A decode is a span of one position, plus one for each draft
token. A prefix cache hit advances the cursor. A preemption frees the request's blocks and returns
it to the waiting queue.

Decodes come first. Prompts share what is left, whether they are running or have yet to be admitted:
up to half goes to those that are much shorter than the first in the queue, and the rest in queue
order. An urgent request goes to the front of the queue but preempts nobody for that. Work is thrown
away only when memory forces it, or when one client request holds far more than its share.
"""

import itertools
import math
import operator
from collections import deque
from typing import Literal

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.request import RequestId
from tokenmill.messages.step import Admission, Span, Spans
from tokenmill.scheduler.running import RunningBatch
from tokenmill.scheduler.snapshots import StateCache
from tokenmill.scheduler.state import Group, Hit, RequestState, Run
from tokenmill.scheduler.transfers import Transfers
from tokenmill.scheduler.waiting import WaitingQueue
from tokenmill.scheduler.work import chunk_end, prompt_budget, work_of

_NO_POSITIONS = range(0)
_MOST_SET_ASIDE = 16
"""In one step, since each costs a look-up in the prefix cache."""


class StepPlanner:
    """Makes one plan."""

    def __init__(
        self,
        config: SchedulerConfig,
        queue: WaitingQueue,
        batch: RunningBatch,
        transfers: Transfers | None,
        num_requests: int,
    ) -> None:
        self._config, self._queue, self._batch, self._transfers = config, queue, batch, transfers
        self._cache = batch.cache
        self.spans = Spans()
        self.runs: dict[RequestId, Run] = {}
        """Of the spans."""
        self.admissions: list[Admission] = []
        # What is left of the step.
        self._tokens = config.limits.max_num_batched_tokens
        self._logit_rows = config.limits.max_logit_rows
        self._sampling_seqs = -(-min(num_requests, config.max_running) // config.num_stages)
        """How many more requests may sample, so that requests spread over the pipeline stages."""
        self._work = 0.0
        self._beyond_paced = 0.0
        """What a step gives up of that work if a small group's token waits for its end."""
        self._ends_small_prompt = False
        self._prompts: list[RequestState] = []
        """The running requests with several positions to go, in queue order; then admitted ones."""
        self._lacks_room = False
        """Whether a request has found no seat, blocks or adapter slot."""
        self._set_aside: list[Group] = []

    def fill(self) -> None:
        self._reclaim_seats()
        num_streams = self._schedule_decodes()
        if self._prompts or self._queue:
            self._schedule_prompts(num_streams)
        if states := self._cache.states:
            self._place_states(states)

    def _schedule_prompts(self, num_streams: int) -> None:
        self._work = prompt_budget(self._config, num_streams)
        self._beyond_paced = self._work - prompt_budget(self._config, max(1, num_streams))
        running, is_first = deque(self._prompts), True
        while self._has_room:
            if waiter := self._waiter_before(running[0] if running else None):
                self._admit_in_turn(waiter)
            elif not running:
                break
            else:
                state = running.popleft()
                if is_first:
                    self._let_short_prompts_overtake(state)
                if state.request.id not in self.runs:
                    self._schedule_prompt(state)
                is_first = False
        for group in self._set_aside:
            self._queue.update(group)

    def _place_states(self, states: StateCache) -> None:
        """Last, since admissions come before snapshots, and may ask for some."""
        requests = {state.request.id: state for state in self._batch.states}
        for index, span in enumerate(self.spans.others):
            state = requests[span.request_id]
            moves, snapshots = states.plan(state, self.runs[span.request_id], span)
            self.spans.others[index] = span._replace(state=moves)
            if self._transfers:
                self._transfers.save_snapshots(state, snapshots)

    @property
    def _has_room(self) -> bool:
        return min(self._work, self._tokens, self._logit_rows) > 0

    @property
    def _free_seats(self) -> int:
        num_loading = self._transfers.num_waiters if self._transfers else 0
        return self._config.max_running - len(self._batch.states) - num_loading

    @property
    def _admits(self) -> bool:
        return not self._lacks_room and self._sampling_seqs > 0

    def _waiter_before(self, state: RequestState | None) -> RequestState | None:
        if not self._admits or len(self._set_aside) == _MOST_SET_ASIDE:
            return None
        first = self._queue.first()
        is_before = first and (state is None or self._queue.key_of(first) < state.queue_key)
        return first if is_before else None

    def _admit_in_turn(self, state: RequestState) -> None:
        if self._ends_small_prompt and state.group.num_unfinished > self._queue.quantum:
            self._work, self._beyond_paced = self._work - self._beyond_paced, 0.0
            if not self._has_room:
                return
        match self._admit(state):
            case "no room":  # Whoever came later would take the room that it waits for.
                self._lacks_room = True
            case "not yet":
                self._queue.set_aside(state.group)
                self._set_aside.append(state.group)

    def _reclaim_seats(self) -> None:
        """Preempt sequences of a large group until those that wait have room."""
        batch, queue, first = self._batch, self._queue, self._queue.first()
        if not first or first.is_paused or not batch.slots.has_room_for(first.request.adapter):
            return
        while victim := batch.find_surplus(first):
            peers = (group for group in queue.unserved if group.priority <= first.group.priority)
            wanted = max(1, len(list(itertools.islice(peers, queue.quantum))))
            has_seats = self._free_seats >= wanted
            if has_seats and batch.room_beside(first, self._cache.find_hit(first)) is not None:
                return
            batch.preempt(victim)

    def _schedule_decodes(self) -> int:
        """Also lists the prompts. Returns how many replies are under way."""
        states, runs, spans, num_streams = self._batch.states, self._batch.runs, self.spans, 0
        size, epoch = self._config.block_size, self._queue.epoch
        lookahead, is_recurrent = self._config.lookahead, self._cache.states is not None
        # Victims leave from the end of the list, which this loop has not reached.
        for index, state in enumerate(states, 1):
            request_id, length = state.request.id, len(state.tokens)
            run = runs[request_id]
            start = run.cursor
            if length - start > 1:
                self._prompts.append(state)
                continue
            num_streams += state.request.max_tokens > 1
            if state.is_paused or not self._sampling_seqs:
                continue
            if start >= length and (
                run.drafts_in_flight or not state.may_run_ahead or length + 1 >= state.max_length
            ):
                continue
            must_grow = start + lookahead >= run.capacity
            if (
                run.drafts
                or run.num_sent != length - 1
                or is_recurrent
                or (must_grow and lookahead)
            ):
                end = length + run.num_output_placeholders
                self._schedule_span(state, run, end, len(states) - index + len(self._prompts))
                continue
            # All that `_schedule_span` would do for a plain decode.
            if must_grow:
                if not (new_blocks := self._cache.add_block(run)):
                    if not self._make_room(state, run, start + 1):
                        continue
                    new_blocks = self._cache.grow(state, run, start + 1)
                spans.new_blocks[len(spans.positions)] = new_blocks
            run.cursor, run.num_sent, state.group.last_epoch = start + 1, length, epoch
            run.num_output_placeholders += 1
            if length // size > run.num_published:
                self._publish(state, run)
            self._tokens -= 1
            self._logit_rows -= 1
            self._sampling_seqs -= 1
            self.runs[request_id] = run
            spans.request_ids.append(request_id)
            spans.positions.append(start)
            spans.new_tokens.append(state.tokens[-1])
        return num_streams

    def _let_short_prompts_overtake(self, first: RequestState) -> None:
        """Shortest first, within half of the step. Below half of `first`'s remaining work,
        overtaking saves a prompt more time than it costs `first`."""
        if (run := self._batch.runs.get(first.request.id)) and run.awaits_media:
            return
        queue, limit = self._queue, self._work_left(first) / 2
        others = (state for state in self._prompts if state.request.id not in self.runs)
        running = sorted(others, key=self._work_left, reverse=True)
        queue.estimate(self._estimate)
        kept = self._work / 2, -(-self._tokens // 2), -(-self._logit_rows // 2)
        self._reserve(*kept)
        num_spans = len(self.spans.others)
        while self._has_room:
            state, work = (self._admits and self._shortest_waiter()) or (None, math.inf)
            if is_running := bool(running and self._work_left(running[-1]) <= work):
                state, work = running[-1], self._work_left(running.pop())
            if state is None or work > limit:
                break
            # A less urgent prompt gets in only if this one step is all that it takes.
            if state.group.priority > first.group.priority and work > self._work:
                if not is_running:
                    break
            elif is_running:
                self._schedule_prompt(state)
            elif self._admit(state) != "admitted":
                queue.forget_estimate(state)
        self._reserve(-kept[0], -kept[1], -kept[2])
        if any(span.samples for span in self.spans.others[num_spans:]):
            self._work = min(self._work, prompt_budget(self._config, 1))

    def _reserve(self, work: float, tokens: int, logit_rows: int) -> None:
        self._work -= work
        self._tokens -= tokens
        self._logit_rows -= logit_rows

    def _shortest_waiter(self) -> tuple[RequestState, float] | None:
        """None if it would take a seat from a group that has fewer."""
        queue = self._queue
        if self._free_seats <= 0 or not (shortest := queue.shortest()):
            return None
        is_due = queue.key_of(shortest[0]).tier <= queue.key_of(queue.first() or shortest[0]).tier
        return shortest if is_due else None

    def _work_left(self, state: RequestState) -> float:
        run = self._batch.runs.get(state.request.id)
        return work_of(self._config, run.cursor, len(state.tokens)) if run else math.inf

    def _estimate(self, state: RequestState) -> float | None:
        hit = self._cache.find_hit(state)
        if self._follows_a_prompt(state, hit):
            return None
        start = hit.num_blocks * self._config.block_size
        return work_of(self._config, start, len(state.tokens))

    def _follows_a_prompt(self, state: RequestState, hit: Hit) -> bool:
        """Whether a running prompt has yet to compute the first block that `state` lacks."""
        size, count = self._config.block_size, hit.num_blocks + 1
        if count * size > self._cache.reusable(state):
            return False
        if self._cache.states:
            return self._ask_for_snapshot(state, count)
        return any(
            (run := self._batch.runs.get(other.request.id))
            and run.publishes
            and run.num_published < count <= len(other.tokens) // size
            and other.parent_hash(count, size) == state.parent_hash(count, size)
            for other in self._prompts
        )

    def _ask_for_snapshot(self, state: RequestState, least: int) -> bool:
        """Have a running prompt take one where it parts from `state`, after `least` blocks or more.

        This plan's spans can still do so. False if no prompt has that point ahead.
        """
        size, asked = self._config.block_size, False
        name = state.parent_hash(least, size)
        for other in self._batch.states:
            run = self._batch.runs[other.request.id]
            if not (run.slots and run.publishes and run.slots.position + 1 < len(other.tokens)):
                continue
            most = min(self._cache.reusable(state), len(other.tokens) - 1) // size
            if most < least or other.parent_hash(least, size) != name:
                continue
            theirs, ours = (each.block_hashes(least, most, size) for each in (other, state))
            point = (least + sum(map(operator.eq, theirs, ours))) * size
            if run.slots.position < point:
                run.slots.points.add(point)
                asked = True
        return asked

    def _admit(self, state: RequestState) -> Literal["admitted", "no room", "not yet"]:
        """Start a waiting request, or a KV load for it, unless it waits for a mask or a prefix."""
        batch = self._batch
        if (
            self._free_seats <= 0
            or not batch.slots.has_room_for(state.request.adapter)
            or (self._config.rules.whole_prompts and len(state.tokens) > self._tokens)
        ):
            return "no room"
        hit = self._cache.find_hit(state)
        if state.is_paused or self._follows_a_prompt(state, hit):
            return "not yet"
        if (room := batch.room_beside(state, hit)) is None:
            return "no room"
        self._queue.remove(state)
        if self._transfers and self._transfers.load_for(state, hit, room):
            return "admitted"
        self.admissions.append(batch.start(state, hit))
        self._schedule_prompt(state)
        if batch.runs[state.request.id].cursor < len(state.tokens):
            self._prompts.append(state)
        return "admitted"

    def _schedule_prompt(self, state: RequestState) -> None:
        config, run = self._config, self._batch.runs.get(state.request.id)
        if run is None:  # It was preempted in this step.
            return
        start, end = run.cursor, len(state.tokens)
        wanted = end
        if not config.rules.whole_prompts:
            wanted = min(end, start + (config.long_prefill_token_threshold or end))
            end = chunk_end(config, start, wanted, self._work)
        self._schedule_span(state, run, end, spare=0)
        is_small = state.group.num_unfinished <= self._queue.quantum
        self._ends_small_prompt |= is_small and run.cursor == len(state.tokens)
        # What rounding leaves of the budget would admit the next request for only a few tokens.
        is_cut = run.cursor == end < wanted or run.awaits_media
        self._work = 0.0 if is_cut else max(0.0, self._work - work_of(config, start, run.cursor))

    def _schedule_span(self, state: RequestState, run: Run, end: int, spare: int) -> None:
        """The longest span up to `end` that leaves a token and a logit row for `spare` others."""
        request, start = state.request, run.cursor
        furthest, scored = start + self._tokens - spare, _NO_POSITIONS
        if unscored := run.unscored:
            furthest = min(furthest, unscored.start + self._logit_rows - spare)
        end, fit = min(end, furthest), None
        if request.media and start < request.media[-1].end and (media := self._batch.media):
            fit = media.fit(request.media, range(start, end), furthest, self._work)
            end, run.awaits_media = fit.end, fit.end == start
            if run.awaits_media:
                return
        if unscored:
            scored = range(unscored.start, min(end, unscored.stop)) or _NO_POSITIONS
        if end + len(run.drafts) > run.capacity and not self._make_room(state, run, end):
            return
        if fit and self._batch.media:
            self._batch.media.use(fit.used)
            self._work -= fit.work
        drafts = run.drafts and self._fit_drafts(state, run, spare)
        is_complete = end == len(state.tokens) + run.num_output_placeholders
        samples = is_complete and (request.max_tokens > 0 or self._config.pools)
        end += len(drafts)
        if drafts and run.slots and self._cache.states:
            self._cache.states.reserve_drafts(run.slots, len(drafts))
        reach = (
            self._look_ahead(state, run, end, spare) if samples and self._config.lookahead else end
        )
        new_blocks = self._cache.grow(state, run, reach) if reach > run.capacity else ()
        new_tokens = tuple(state.tokens[run.num_sent :])
        run.num_sent += len(new_tokens)
        run.cursor, run.drafts, run.drafts_in_flight = end, (), drafts
        run.num_output_placeholders += samples
        if scored:
            run.unscored = unscored[len(scored) :]
        if min(end, len(state.tokens)) // self._config.block_size > run.num_published:
            self._publish(state, run)

        state.group.last_epoch = self._queue.epoch
        self._tokens -= end - start
        self._logit_rows -= len(scored) + samples + len(drafts)
        self._sampling_seqs -= samples
        self.runs[request.id] = run
        self.spans.others.append(
            Span(request.id, start, end, new_blocks, scored, samples, new_tokens, drafts)
        )

    def _publish(self, state: RequestState, run: Run) -> None:
        filled = self._cache.publish(state, run)
        if self._transfers:
            self._transfers.save(state, filled)

    def _look_ahead(self, state: RequestState, run: Run, end: int, spare: int) -> int:
        """How far a draft head gets blocks: to `end` only, if others may need the rest."""
        reach = max(end, min(end + self._config.lookahead, state.max_length - 1))
        if reach <= run.capacity:
            return reach
        self._cache.slide(run)
        return reach if self._can_spare_blocks(state, run, reach, spare) else end

    def _can_spare_blocks(self, state: RequestState, run: Run, end: int, spare: int) -> bool:
        """Whether growing to `end` leaves a block for each table of `spare` other requests."""
        missing = self._cache.count_missing_blocks(state, run, end)
        return missing + spare * len(run.tables) <= self._cache.pool.num_free

    def _fit_drafts(self, state: RequestState, run: Run, spare: int) -> tuple[int, ...]:
        """The draft tokens that crowd out no other request, and that the reply has room for."""
        config, length = self._config, len(state.tokens) + run.num_output_placeholders
        # Reserve rows for waiting requests, but at most half: they may be waiting for blocks.
        admissible = min(self._free_seats, config.limits.max_logit_rows // 2)
        free = min(self._tokens, self._logit_rows) - config.whole_tokens
        count = min(
            len(run.drafts),
            free - spare - min(len(self._queue), admissible) - 1,
            state.max_length - length - 1,
            len(run.drafts) if state.uses_long_rope else config.long_after - length,
        )
        if states := self._cache.states:  # Likewise for state slots.
            awaited = min(len(self._queue), self._free_seats, -(-states.num_spare // 2))
            count = min(count, states.num_spare - awaited)
        end = length + count
        if end > run.capacity and not self._can_spare_blocks(state, run, end, spare):
            count = run.capacity - length
        return run.drafts[: max(0, count)]

    def _make_room(self, state: RequestState, run: Run, end: int) -> bool:
        """Preempt the last in the queue until a running request can grow. False if it cannot."""
        self._cache.slide(run)
        while self._cache.count_missing_blocks(state, run, end) > self._cache.pool.num_free:
            self._lacks_room = True
            victim = self._batch.states[-1]
            if victim.request.id in self.runs:  # Too late for this step. It ends sooner or later.
                return False
            self._batch.preempt(victim)
            if victim is state:
                return False
        return True
