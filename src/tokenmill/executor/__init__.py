"""Carries plans to workers and results back."""

from typing import Protocol

from tokenmill.messages.step import StepPlan, StepResult


class Executor(Protocol):
    """A worker in this process is its own executor."""

    def execute(self, plan: StepPlan) -> StepResult: ...

    def reset(self) -> None:
        """Forget every request."""

    def close(self) -> None:
        """Free the weights, the cache and the threads."""
