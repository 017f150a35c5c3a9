"""One step: schedule, execute, commit."""

import dataclasses
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import assert_never

from tokenmill.config.sections import EngineConfig
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.engine.constraints import Constraints
from tokenmill.executor.interface import Executor
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.control import (
    Control,
    LimitThreads,
    Pause,
    Reset,
    ResetPrefixCache,
    SetWeightVersion,
    Sleep,
    UpdateWeights,
)
from tokenmill.messages.request import (
    FIRST_WEIGHT_VERSION,
    EngineOutput,
    EngineRequest,
    EngineStats,
    RequestId,
)
from tokenmill.messages.step import StepPlan
from tokenmill.scheduler.scheduler import Scheduler


class EngineCore:
    """One replica: the `Engine` of one scheduler and its workers."""

    def __init__(
        self, config: EngineConfig, executor: Executor, connector: SchedulerConnector | None = None
    ) -> None:
        self.config = config
        self._executor = executor
        self._connector = connector
        self._totals: Counter[str] = Counter()
        self._scheduler = Scheduler(config.scheduler, connector, self._totals)
        self._constraints = Constraints(self._scheduler, config.scheduler.runs_ahead)
        self._was_idle = False
        """Whether the latest plan had no span, as when every sequence waits for its mask."""
        self._in_flight: deque[StepPlan] = deque()
        self._unmasked: StepPlan | None = None
        """The latest plan, while it awaits its masks."""
        self._drained: deque[list[EngineOutput]] = deque()
        """The outputs of each plan that `control` has committed, until `step` returns them."""
        self._is_paused = False
        self._weight_version = FIRST_WEIGHT_VERSION

    @property
    def has_work(self) -> bool:
        return bool(self._drained) or (not self._is_paused and self._scheduler.has_work)

    @property
    def busy_since(self) -> None:
        return None

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        if constraint is not None and request.stream_interval > 1:  # Its masks follow the outputs.
            request = dataclasses.replace(request, stream_interval=1)
        self._scheduler.add(request)
        if constraint is not None:
            self._constraints.add(request.id, constraint, request.reply)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        for request_id in request_ids:
            self._scheduler.abort(request_id)
            self._constraints.drop(request_id)

    def step(self) -> list[EngineOutput]:
        """Fill the queue of plans, and commit the oldest."""
        if self._drained:
            return self._drained.popleft()
        is_idle = self._was_idle and not any(plan.spans for plan in self._in_flight)
        if failures := self._constraints.resume(is_idle=is_idle):
            return failures
        started = time.monotonic()
        self._send_masks()
        while self._submit_next():
            self._send_masks()
        outputs = self._commit(started)
        if self.config.scheduler.runs_ahead and not self._in_flight and self._scheduler.has_running:
            self._submit_next()  # It had to wait for this result, but runs while that is delivered.
        return outputs

    def check(self) -> None:
        self._executor.check()

    def control(self, message: Control) -> None:
        while self._in_flight and not isinstance(message, Reset):
            if failures := self._constraints.resume(is_idle=False):
                self._drained.append(failures)
            self._send_masks()
            self._drained.append(self._commit(time.monotonic()))
        match message:
            case Reset():
                self._scheduler = Scheduler(self.config.scheduler, self._connector, self._totals)
                self._constraints.clear()
                self._constraints = Constraints(self._scheduler, self.config.scheduler.runs_ahead)
                self._unmasked = None
                self._in_flight.clear()
                self._drained.clear()
            case ResetPrefixCache(recompute_running):
                self._scheduler.reset_prefix_cache(recompute_running)
            case LimitThreads():
                pass
            case Pause(is_paused):
                self._is_paused = is_paused
            case SetWeightVersion(version):
                self._weight_version = version
            case UpdateWeights() | Sleep():
                self._empty_caches()
            case _:
                assert_never(message)
        self._executor.control(message)

    def close(self) -> None:
        self._constraints.close()
        self._executor.close()

    def _submit_next(self) -> bool:
        if (plan := self._scheduler.schedule()) is None:
            return False
        self._was_idle = not plan.spans
        if self._constraints.restricts(plan.spans):
            self._unmasked = plan = plan._replace(awaits_masks=True)
        self._in_flight.append(plan)
        self._executor.submit(plan)
        return True

    def _send_masks(self) -> None:
        """Unless they follow from tokens that the plan before is still sampling."""
        is_ahead = self.config.scheduler.runs_ahead and len(self._in_flight) > 1
        if self._unmasked is not None and not is_ahead:
            plan, self._unmasked = self._unmasked, None
            self._executor.restrict(self._constraints.masks_for(plan.spans))

    def _empty_caches(self) -> None:
        """A connector's transfers end first, since their blocks belong to the present weights."""
        self.control(ResetPrefixCache(recompute_running=True))
        while (plan := self._scheduler.schedule_transfers()) is not None:
            self._in_flight.append(plan)
            self._executor.submit(plan)
            self._drained.append(self._commit(time.monotonic()))

    def _commit(self, started: float) -> list[EngineOutput]:
        outputs = self._scheduler.commit(self._in_flight.popleft(), self._executor.receive())
        self._constraints.advance(outputs, time.monotonic() - started)
        if (version := self._weight_version) != FIRST_WEIGHT_VERSION:
            return [output._replace(weight_version=version) for output in outputs]
        return outputs
