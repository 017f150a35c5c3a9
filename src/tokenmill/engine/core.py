"""The step loop: schedule, execute, commit."""

from collections.abc import Iterable

from tokenmill.config.sections import EngineConfig
from tokenmill.engine.constraints import Constraints
from tokenmill.executor import Executor
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.scheduler.scheduler import Scheduler


class Engine:
    """Runs sequences of token ids. It knows no text, and belongs to one thread at a time."""

    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.config = config
        self._executor = executor
        self._scheduler = Scheduler(config.scheduler)
        self._constraints = Constraints()

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        """Queue a sequence. The engine takes over `constraint`, which must allow a first token."""
        self._scheduler.add(request)
        if constraint is not None:
            self._constraints.add(request.id, constraint)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        """Drop requests and free their blocks. Ids that have already ended are ignored."""
        for request_id in request_ids:
            self._scheduler.abort(request_id)
            self._constraints.drop(request_id)

    def step(self) -> list[EngineOutput]:
        """Advance the batch once. If this raises, call `reset` before anything else."""
        plan = self._constraints.restrict(self._scheduler.schedule())
        outputs = self._scheduler.commit(plan, self._executor.execute(plan))
        return self._constraints.advance(outputs, abort=self._scheduler.abort)

    def reset(self) -> None:
        """Drop every request and the prefix cache, from any state, even an interrupted step."""
        self._scheduler = Scheduler(self.config.scheduler)
        self._constraints = Constraints()
        self._executor.reset()

    def close(self) -> None:
        self._executor.close()
