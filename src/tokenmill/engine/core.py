"""The step loop: schedule, execute, commit."""

from collections.abc import Iterable

from tokenmill.config.sections import EngineConfig
from tokenmill.executor import Executor
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.scheduler.scheduler import Scheduler


class Engine:
    """Runs sequences of token ids. It knows no text, and belongs to one thread at a time."""

    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self.config = config
        self._executor = executor
        self._scheduler = Scheduler(config.scheduler)

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def add(self, request: EngineRequest) -> None:
        self._scheduler.add(request)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        """Drop requests and free their blocks. Ids that have already ended are ignored."""
        for request_id in request_ids:
            self._scheduler.abort(request_id)

    def step(self) -> list[EngineOutput]:
        """Advance the batch once. If this raises, call `reset` before anything else."""
        plan = self._scheduler.schedule()
        return self._scheduler.commit(plan, self._executor.execute(plan))

    def reset(self) -> None:
        """Drop every request and the prefix cache, from any state, even an interrupted step."""
        self._scheduler = Scheduler(self.config.scheduler)
        self._executor.reset()

    def close(self) -> None:
        self._executor.close()
