"""The one scheduling rule: each step grants requests a span of their uncomputed positions.

A prompt is a long span, or several; a decode is a span of one; a prefix cache hit moves the
cursor on; a preemption gives the blocks back and sends the request to wait again.

Running requests come first, in order of rank, and each gets at least one position in every step.
When blocks run out, the last in rank is preempted. Waiting requests are admitted, also by rank,
into what is left. An urgent one goes to the front of the line but displaces nobody: as in vLLM,
work is thrown away only when memory forces it.
"""

import bisect
import itertools
from dataclasses import dataclass
from operator import attrgetter

from tokenmill.config.sections import SchedulerConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.messages.step import Admission, BlockCopy, BlockId, Span, StepPlan, StepResult
from tokenmill.scheduler.blocks import BlockHash, BlockPool
from tokenmill.scheduler.state import Rank, RequestState
from tokenmill.scheduler.waiting import WaitingQueue

_BY_RANK = attrgetter("rank")
_NO_POSITIONS = range(0)


@dataclass(slots=True)
class _Budget:
    """What is left of one step."""

    tokens: int
    logit_rows: int


class Scheduler:
    """Call `schedule`, run the plan, then `commit`. `add` and `abort` may come at any time.

    Every plan must be run, even if its requests are aborted meanwhile: the blocks that it fills
    enter the prefix cache when it is made, so that requests which arrive together share them.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._block_size = config.block_size
        limits = config.limits
        # No more may run than can each have a position and a row of logits.
        self._max_running = min(
            limits.max_num_seqs, limits.max_num_batched_tokens, limits.max_logit_rows
        )
        self._pool = BlockPool(config.num_blocks)
        self._states: dict[RequestId, RequestState] = {}
        self._running: list[RequestState] = []
        self._waiting = WaitingQueue()
        self._releases: list[RequestId] = []
        """Requests that the worker still holds and must drop in the next plan."""
        self._copies: list[BlockCopy] = []
        self._filled: list[tuple[BlockId, BlockHash, list[int]]] = []
        """The blocks that the latest plan fills, each with its parent and its tokens."""
        self._arrivals = itertools.count()
        self._num_preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self._states or self._releases)

    def stats(self) -> EngineStats:
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            num_free_blocks=self._pool.num_free,
            num_blocks=self._pool.num_blocks,
            num_preemptions=self._num_preemptions,
        )

    def add(self, request: EngineRequest) -> None:
        """Queue a request. One that could never end is refused, or it would block the line."""
        prompt, longest = request.prompt, self._config.max_request_len
        if not prompt:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if len(prompt) + request.max_tokens > longest:
            raise InvalidRequestError(
                f"{len(prompt)} prompt tokens and max_tokens={request.max_tokens} are more than "
                f"the {longest} tokens that the KV cache can hold"
            )
        priority = request.priority if self._config.policy == "priority" else 0
        state = RequestState(
            request,
            Rank(priority, next(self._arrivals)),
            # Cuts only the last token of a prompt with no reply, whose logits nobody reads.
            tokens=list(prompt[: longest - 1]),
            unscored=range(0 if request.prompt_logprobs is None else len(prompt) - 1),
        )
        self._states[request.id] = state
        self._waiting.push(state)

    def abort(self, request_id: RequestId) -> None:
        """Drop a request, which then has no further output. An unknown id is ignored."""
        state = self._states.pop(request_id, None)
        if state is None:
            return
        if state.blocks:
            self._release(state)
        else:
            self._waiting.remove(state)

    def schedule(self) -> StepPlan:
        limits, running = self._config.limits, self._running
        budget = _Budget(limits.max_num_batched_tokens, limits.max_logit_rows)
        preemptions_before = self._num_preemptions
        spans: list[Span] = []
        admissions: list[Admission] = []
        for filled in self._filled:
            self._pool.mark_computed(*filled)
        self._filled.clear()

        # Victims leave from the end of the list, which this loop has not reached.
        for index, state in enumerate(running, 1):
            new_blocks: tuple[BlockId, ...] = ()
            if len(state.tokens) > len(state.blocks) * self._block_size:
                if not self._make_room(state):
                    break
                new_blocks = self._grow(state)
            spans.append(self._grant(state, new_blocks, budget, spare=len(running) - index))

        if self._num_preemptions == preemptions_before:
            while self._waiting and budget.tokens and budget.logit_rows:
                state = self._waiting.first()
                if len(running) == self._max_running or not self._admit(state):
                    break
                reply = tuple(state.tokens[len(state.request.prompt) :])
                admissions.append(Admission(state.request, reply))
                spans.append(self._grant(state, tuple(state.blocks), budget, spare=0))

        plan = StepPlan(tuple(self._releases), tuple(admissions), tuple(spans), tuple(self._copies))
        self._releases.clear()
        self._copies.clear()
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Apply a plan's result. There is an output for each request that drew or ended."""
        outputs = []
        for span, span_result in zip(plan.spans, result.spans, strict=True):
            state = self._states.get(span.request_id)
            if state is None or (output := state.record(span_result)) is None:
                continue
            outputs.append(output)
            if output.finish_reason:
                del self._states[span.request_id]
                self._release(state)
        return outputs

    def _grant(
        self, state: RequestState, new_blocks: tuple[BlockId, ...], budget: _Budget, spare: int
    ) -> Span:
        """The longest span that leaves a position and a row for each of `spare` other requests."""
        start, length = state.cursor, len(state.tokens)
        end = min(length, start + budget.tokens - spare)
        scored = _NO_POSITIONS
        if unscored := state.unscored:
            end = min(end, unscored.start + budget.logit_rows - spare)
            scored = range(unscored.start, min(end, unscored.stop)) or _NO_POSITIONS
        samples = end == length and state.request.max_tokens > 0
        budget.tokens -= end - start
        budget.logit_rows -= len(scored) + samples
        state.cursor = end

        first, stop = start // self._block_size, end // self._block_size
        if first < stop and self._config.enable_prefix_caching:
            self._publish(state, first, stop)
        return Span(state.request.id, start, end, new_blocks, scored, samples)

    def _publish(self, state: RequestState, first: int, stop: int) -> None:
        size = self._block_size
        parent = state.parent_hash(first, size)
        for index, block_hash in enumerate(state.block_hashes(first, stop, size), first):
            block = state.blocks[index]
            self._pool.publish(block, block_hash)
            self._filled.append((block, parent, state.tokens[index * size : (index + 1) * size]))
            parent = block_hash

    def _admit(self, state: RequestState) -> bool:
        """Start a waiting request with blocks for all its tokens, if it can then run a while."""
        hits = self._find_hits(state)
        needed = self._blocks_lacking(state) - len(hits) + self._pool.count_free(hits)
        # With a block in hand for each request, none is preempted for a block's worth of steps.
        # A request alone needs no margin, and always fits.
        margin = len(self._running) + 1 if self._running else 0
        if needed + margin > self._pool.num_free:
            return False
        self._waiting.remove(state)
        bisect.insort(self._running, state, key=_BY_RANK)
        self._pool.hold(hits)
        state.blocks += hits
        state.cursor = len(hits) * self._block_size
        parent = state.parent_hash(len(hits), self._block_size)
        end = min(state.cursor + self._block_size, self._reusable(state))
        sequel = self._pool.find_sequel(parent, state.tokens[state.cursor : end])
        self._grow(state)
        if sequel:
            # The common prefix ends within a block, which is copied since it cannot be shared.
            source, count = sequel
            self._copies.append(BlockCopy(source, state.blocks[len(hits)]))
            state.cursor += count
        if state.num_cached_tokens is None:
            state.num_cached_tokens = state.cursor
        return True

    def _reusable(self, state: RequestState) -> int:
        """How many positions may come from the cache: those before the first with needed logits."""
        if not self._config.enable_prefix_caching:
            return 0
        return state.unscored.start if state.unscored else len(state.tokens) - 1

    def _find_hits(self, state: RequestState) -> list[BlockId]:
        size = self._block_size
        return self._pool.find_prefix(state.block_hashes(0, self._reusable(state) // size, size))

    def _blocks_lacking(self, state: RequestState) -> int:
        return -(-len(state.tokens) // self._block_size) - len(state.blocks)

    def _grow(self, state: RequestState) -> tuple[BlockId, ...]:
        new_blocks = tuple(self._pool.allocate() for _ in range(self._blocks_lacking(state)))
        state.blocks += new_blocks
        return new_blocks

    def _make_room(self, state: RequestState) -> bool:
        """Preempt until a running request can grow. False if it had to go itself."""
        while self._blocks_lacking(state) > self._pool.num_free:
            victim = self._running[-1]
            self._release(victim)
            self._waiting.push(victim)
            self._num_preemptions += 1
            if victim is state:
                return False
        return True

    def _release(self, state: RequestState) -> None:
        """Take a running request out of the batch, and its blocks from it."""
        del self._running[bisect.bisect_left(self._running, state.rank, key=_BY_RANK)]
        self._pool.release(state.blocks)
        state.blocks.clear()
        self._releases.append(state.request.id)
