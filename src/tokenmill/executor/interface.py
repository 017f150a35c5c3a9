"""The interface between one replica's scheduler and its workers."""

from collections.abc import Sequence
from typing import Protocol

from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import StepLimits
from tokenmill.messages.control import Control
from tokenmill.messages.step import Masks, StepPlan, StepResult
from tokenmill.worker.loading import WorkerReport


class Executor(Protocol):
    """Every worker runs every plan, in order. If one has died, calls raise `EngineStoppedError`."""

    def submit(self, plan: StepPlan) -> None:
        """Start a plan, without waiting for earlier ones."""

    def restrict(self, masks: Masks) -> None:
        """For the latest plan, which awaits them. Call it before that plan's `receive`."""

    def receive(self) -> StepResult:
        """The result of the oldest plan in flight, with every worker's connector output."""

    def check(self) -> None:
        """Look for dead workers, without waiting."""

    def control(self, message: Control) -> None:
        """Return when every worker has applied it. The results of plans in flight are dropped.

        It works even after an interrupted call.
        """

    def close(self) -> None:
        """Free the weights, the cache, the threads and the processes. It never raises."""


class LoadedWorkers(Protocol):
    """One replica's workers with their weights in memory, before they have caches."""

    def measure(self, limits: StepLimits) -> Sequence[WorkerReport]:
        """One for each worker, by stage and then rank. Call it once all replicas have loaded."""

    def start(self, limits: StepLimits, num_blocks: int, numerics: Numerics) -> Executor: ...

    def close(self) -> None:
        """Free the workers after a start-up that failed."""


class WorkerProcesses(LoadedWorkers, Protocol):
    """Workers in processes of their own. Any thread may watch, end and replace them."""

    @property
    def is_silent(self) -> bool:
        """Whether one has missed several heartbeats, as when it is stopped or cut off."""

    def kill(self, cause: str) -> None:
        """End them all. Whoever waits for one gets `EngineStoppedError` with this cause."""

    def respawn(self) -> "WorkerProcesses":
        """Once these have ended: new ones on the same cores and devices, which begin to load."""

    def await_loading(self) -> None: ...
