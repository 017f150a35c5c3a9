"""An `AsyncLLM` for a process that serves several models."""

import dataclasses

from tokenmill.config.args import EngineArgs
from tokenmill.engine.interface import Engine
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.messages.control import LimitThreads


class IsolatedLLM(AsyncLLM):
    """Its weights, caches and kernels are in other processes, even for a single worker.

    So a native crash cannot end this one, and `shutdown` returns all their memory to the system.
    """

    def _load(self, args: EngineArgs) -> Engine:
        if not args.has_worker_processes:
            args = dataclasses.replace(args, distributed_executor_backend="mp")
        self._core = super()._load(args)
        return self._core

    @property
    def is_halted(self) -> bool:
        """Whether it is paused or asleep, so that its requests only wait."""
        return self._lifecycle.is_paused or self._lifecycle.is_sleeping

    def check_running(self) -> None:
        """`check_health`, for callers that cannot await."""
        self._check_health()

    def limit_threads(self, most: int) -> None:
        """Of each worker, from the next step on. It does not wait."""
        self._engine.post(LimitThreads(most))

    def shutdown(self) -> None:
        """Also ends the workers of a stuck step, which the engine's thread would wait for."""
        super().shutdown()
        if self._engine.stuck:
            self._core.close()
