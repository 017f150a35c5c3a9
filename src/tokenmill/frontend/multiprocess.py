"""An `AsyncLLM` whose engine has a process, and so a GIL, of its own."""

import contextlib
from collections.abc import Iterator

from tokenmill.backends.platforms import may_be_accelerator
from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.machine import Machine
from tokenmill.config.pooler import read_pooler
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.engine_process.client import EngineClient
from tokenmill.frontend.loaded import Started, Starter
from tokenmill.models.registry import describe_model, image_processor


def has_core_to_spare(args: EngineArgs) -> bool:
    """Whether the kernels leave one for the event loop. If not, a second process only costs."""
    if may_be_accelerator(args.device, args.backend):
        return True
    threads = args.num_threads
    return threads is not None and args.num_workers * threads < Machine().num_threads()


class MultiprocessLLM(AsyncLLM):
    """Text stays in this process. The scheduler, the grammars' masks and the workers leave it."""

    @property
    def engine_pid(self) -> int:
        return self._client.pid

    def _start(self, args: EngineArgs) -> None:
        super()._start(args)
        self._client.on_work = self._engine.notice_work
        self._preparer.makes_portable_constraints = True

    @contextlib.contextmanager
    def _starting(self, args: EngineArgs) -> Iterator[Starter]:
        def start(checkpoint: Checkpoint) -> Started:
            client.load(args)
            if client.config.scheduler.media is None:  # It may have started without its tower.
                return client, None
            pooler = read_pooler(args.pooler_config)
            spec = describe_model(checkpoint, args.runner, args.model_impl, pooler)
            return client, image_processor(checkpoint, spec)

        client = self._client = EngineClient()
        try:
            yield start
        except BaseException:
            client.kill()
            raise

    def shutdown(self) -> None:
        """Also ends the process if its step is stuck."""
        super().shutdown()
        if self._engine.stuck:
            self._client.kill()
