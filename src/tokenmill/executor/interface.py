"""The seam between one replica's scheduler and its workers."""

from collections.abc import Sequence
from typing import Protocol

from tokenmill.config.sections import StepLimits
from tokenmill.messages.step import StepPlan, StepResult
from tokenmill.worker.loading import WorkerReport


class Executor(Protocol):
    """Every worker runs every plan, in order. If one has died, calls raise `EngineStoppedError`."""

    def submit(self, plan: StepPlan) -> None:
        """Start a plan, without waiting for earlier ones."""

    def receive(self) -> StepResult:
        """The result of the oldest plan in flight, with every worker's connector output."""

    def check(self) -> None:
        """Look for dead workers, without waiting."""

    def reset(self) -> None:
        """Forget every request and the plans in flight, even after an interrupted call."""

    def close(self) -> None:
        """Free the weights, the cache, the threads and the processes. It never raises."""


class LoadedWorkers(Protocol):
    """One replica's workers with their weights in memory, before they have caches."""

    def measure(self, limits: StepLimits) -> Sequence[WorkerReport]:
        """One for each worker, by stage and then rank. Call it once all replicas have loaded."""

    def start(self, limits: StepLimits, num_blocks: int) -> Executor: ...

    def close(self) -> None:
        """For a start-up that fails."""
