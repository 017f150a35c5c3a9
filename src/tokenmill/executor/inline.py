"""The executor for a single worker in the engine's own process."""

from collections import deque
from collections.abc import Callable, Sequence

from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import StepLimits
from tokenmill.messages.control import Control
from tokenmill.messages.step import IntermediateTensors, Masks, StepPlan, StepResult
from tokenmill.worker.loading import LoadedWorker, WorkerReport
from tokenmill.worker.worker import Worker


class InlineExecutor:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._in_flight: deque[Callable[[], StepResult | IntermediateTensors]] = deque()

    def submit(self, plan: StepPlan) -> None:
        self._in_flight.append(self._worker.begin(plan, None))

    def restrict(self, masks: Masks) -> None:
        self._worker.restrict(masks)

    def receive(self) -> StepResult:
        result = self._in_flight.popleft()()
        assert isinstance(result, StepResult)
        return result

    def check(self) -> None:
        """This worker lives as long as its caller."""

    def control(self, message: Control) -> None:
        self._in_flight.clear()
        self._worker.control(message)

    def close(self) -> None:
        self._in_flight.clear()
        self._worker.close()


class InlineWorkers:
    def __init__(self, worker: LoadedWorker) -> None:
        self._worker = worker

    def measure(self, limits: StepLimits) -> Sequence[WorkerReport]:
        return [self._worker.measure(limits)]

    def start(self, limits: StepLimits, num_blocks: int, numerics: Numerics) -> InlineExecutor:
        return InlineExecutor(self._worker.start(limits, num_blocks, numerics))

    def close(self) -> None:
        """The weights are freed with this object."""
