"""The executor for one replica's worker processes, whether `mp` or Ray started them."""

import contextlib
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import StepLimits
from tokenmill.connectors.interface import CLOSING_SECONDS
from tokenmill.errors import EngineStoppedError, TokenmillError
from tokenmill.executor.links import Link, Lost, Unreadable, encode_portable
from tokenmill.executor.placement import Process
from tokenmill.executor.protocol import (
    HEARTBEAT_SECONDS,
    Ack,
    Close,
    Command,
    Done,
    Failed,
    Heartbeat,
    Logged,
    Measure,
    Restrict,
    Start,
)
from tokenmill.messages.control import Control
from tokenmill.messages.step import Masks, StepPlan, StepResult
from tokenmill.messages.transfer import merge_outputs
from tokenmill.worker.loading import WorkerReport

_CLOSE_SECONDS = 15.0
"""How long `close` waits for the plans in flight to finish."""
_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_NO_MASKS = Restrict({})
"""Lets a plan end whose masks an interrupt has cut off, since later stages wait for its tensors."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class WorkerHandle:
    name: str
    """For logs and errors, such as "the worker of stage 1 (pid 7 on alpha)"."""
    process: Process
    link: Link
    replies: queue.SimpleQueue[object] = field(default_factory=queue.SimpleQueue)
    disconnected: threading.Event = field(default_factory=threading.Event)


class RemoteWorkers:
    """`WorkerProcesses`, and after `start` their `Executor`. The first failure ends them all.

    The main thread neither sends nor receives. Python raises `KeyboardInterrupt` only there,
    so an interrupt cannot cut a message in two, or let a plan reach only some of the workers.
    """

    def __init__(
        self,
        workers: Sequence[WorkerHandle],
        num_ranks: int,
        has_connector: bool,
        respawn: Callable[[], "RemoteWorkers"],
    ) -> None:
        """`workers` are sorted by stage and then rank, and have been told to load."""
        self._close_seconds = _CLOSE_SECONDS + has_connector * CLOSING_SECONDS
        self._workers, self._last_stage = workers, workers[-num_ranks:]
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._failure: TokenmillError | None = None
        self._num_commands = 0
        self._respawn = respawn
        self._heard_at = {worker.name: time.monotonic() for worker in workers}
        self._is_started = self._is_closing = False
        self._owner = os.getpid()
        self._ending = threading.RLock()
        threading.Thread(target=self._broadcast, name="tokenmill-plans", daemon=True).start()
        for worker in workers:
            worker.link.listen(functools.partial(self._on_message, worker))

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - min(self._heard_at.values()) > _SILENCE_SECONDS

    def kill(self, cause: str) -> None:
        self._end(EngineStoppedError(cause))

    def respawn(self) -> "RemoteWorkers":
        return self._respawn()

    def await_loading(self) -> None:
        self._gather(self._workers, Done)

    def measure(self, limits: StepLimits) -> Sequence[WorkerReport]:
        self._send(Measure(limits))
        return self._gather(self._workers, WorkerReport)

    def start(self, limits: StepLimits, num_blocks: int, numerics: Numerics) -> Self:
        self._send(Start(limits, num_blocks, numerics))
        self._gather(self._workers, Done)
        self._is_started = True
        return self

    def submit(self, plan: StepPlan) -> None:
        self._send(plan)

    def restrict(self, masks: Masks) -> None:
        self._send(Restrict(masks))

    def receive(self) -> StepResult:
        # Each rank of the last stage reports for the same rank of all stages.
        results = self._gather(self._last_stage, StepResult)
        results[0].kv_connector_output = merge_outputs(*(r.kv_connector_output for r in results))
        return results[0]

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure.with_traceback(None)

    def control(self, message: Control) -> None:
        self._num_commands += 1
        self._send(_NO_MASKS)
        self._send(Command(self._num_commands, message))
        for ack in [self._next_ack(worker) for worker in self._workers]:
            if ack.refusal:
                raise ack.refusal

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child shares the sockets, and must leave them.
            return
        self._is_closing = True
        try:
            if self._is_started and self._failure is None:
                self._outbox.put(encode_portable(_NO_MASKS))
                self._outbox.put(encode_portable(Close()))
                deadline = time.monotonic() + self._close_seconds
                for worker in self._workers:
                    worker.disconnected.wait(deadline - time.monotonic())
        finally:
            self._end(EngineStoppedError("the engine is closed"))

    def _send(self, message: object) -> None:
        self.check()
        data = encode_portable(message)
        if threading.current_thread() is threading.main_thread() or self._outbox.unfinished_tasks:
            self._outbox.put(data)
        else:  # Waking another thread would add to every step.
            self._send_to_all(data)

    def _gather(self, workers: Sequence[WorkerHandle], kind: type[_T]) -> list[_T]:
        replies = []
        for worker in workers:
            reply = self._next_reply(worker)
            assert isinstance(reply, kind), f"{worker.name} sent a {type(reply).__name__}"
            replies.append(reply)
        return replies

    def _next_ack(self, worker: WorkerHandle) -> Ack:
        while True:
            reply = self._next_reply(worker)
            if isinstance(reply, Ack) and reply.serial == self._num_commands:
                return reply

    def _next_reply(self, worker: WorkerHandle) -> object:
        self.check()
        reply = worker.replies.get()
        self.check()
        return reply

    def _broadcast(self) -> None:
        while (data := self._outbox.get()) is not None:
            self._send_to_all(data)
            self._outbox.task_done()

    def _send_to_all(self, data: bytes) -> None:
        for worker in self._workers:
            worker.link.send_encoded(data)

    def _on_message(self, worker: WorkerHandle, message: object) -> None:
        self._heard_at[worker.name] = time.monotonic()
        match message:
            case Heartbeat():
                pass
            case Logged(logger, level, text):
                logging.getLogger(logger).log(level, "In %s: %s", worker.name, text)
            case Failed(cause) | Unreadable(cause):
                self._end(self._explain(worker, cause))
            case Lost():
                worker.disconnected.set()
                if self._failure is None and not self._is_closing:
                    self._end(EngineStoppedError(f"{worker.name} {worker.process.exit_reason()}"))
            case _:
                worker.replies.put(message)

    def _explain(self, worker: WorkerHandle, cause: TokenmillError | str) -> TokenmillError:
        if isinstance(cause, str | EngineStoppedError) or self._is_started:
            return EngineStoppedError(f"{worker.name} failed: {cause}")
        cause.add_note(f"Raised by {worker.name}.")
        return cause

    def _end(self, cause: TokenmillError) -> None:
        """Whichever thread calls it, no process is left when it returns."""
        with self._ending, contextlib.ExitStack() as processes:
            if self._failure is not None:
                return
            self._failure = cause
            self._outbox.put(None)
            for worker in self._workers:
                processes.callback(worker.process.stop)
                worker.link.close()
                worker.replies.put(Lost())
