"""The front process's side of one replica's workers, whether `mp` or Ray started them."""

import contextlib
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import StepLimits
from tokenmill.connectors.interface import CLOSING_SECONDS
from tokenmill.errors import EngineStoppedError, TokenmillError
from tokenmill.executor.links import Link, Lost, Unreadable, encode_order
from tokenmill.executor.placement import Process
from tokenmill.executor.protocol import Close, Command, Done, Failed, Logged, Measure, Obeyed, Start
from tokenmill.messages.control import Control
from tokenmill.messages.step import StepPlan, StepResult
from tokenmill.messages.transfer import merge_outputs
from tokenmill.worker.loading import WorkerReport

_CLOSE_SECONDS = 15.0
"""For the plans in flight."""

_T = TypeVar("_T")


@dataclass(frozen=True)
class Member:
    name: str
    """For people, such as "the worker of stage 1 (pid 7 on alpha)"."""
    process: Process
    link: Link
    replies: queue.SimpleQueue[object] = field(default_factory=queue.SimpleQueue)
    gone: threading.Event = field(default_factory=threading.Event)


class RemoteWorkers:
    """`LoadedWorkers`, and after `start` their `Executor`. The first failure ends them all.

    Only threads of its own touch the links. Python raises `KeyboardInterrupt` in the main thread,
    so an interrupt cannot cut a message in two, or let a plan reach only some of the workers.
    """

    def __init__(self, members: Sequence[Member], num_ranks: int, has_connector: bool) -> None:
        """`members` go by stage and then rank, and have been told to load."""
        self._close_seconds = _CLOSE_SECONDS + has_connector * CLOSING_SECONDS
        self._members, self._last_stage = members, members[-num_ranks:]
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._failure: TokenmillError | None = None
        self._num_commands = 0
        self._is_started = self._is_closing = False
        self._owner = os.getpid()
        self._ending = threading.RLock()
        threading.Thread(target=self._broadcast, name="tokenmill-plans", daemon=True).start()
        for member in members:
            member.link.listen(functools.partial(self._hear, member))

    def await_loading(self) -> None:
        self._gather(self._members, Done)

    def measure(self, limits: StepLimits) -> Sequence[WorkerReport]:
        self._tell(Measure(limits))
        return self._gather(self._members, WorkerReport)

    def start(self, limits: StepLimits, num_blocks: int, numerics: Numerics) -> Self:
        self._tell(Start(limits, num_blocks, numerics))
        self._gather(self._members, Done)
        self._is_started = True
        return self

    def submit(self, plan: StepPlan) -> None:
        self._tell(plan)

    def receive(self) -> StepResult:
        # Each rank of the last stage reports for the same rank of all stages.
        results = self._gather(self._last_stage, StepResult)
        transfers = merge_outputs(*(result.kv_connector_output for result in results))
        return StepResult(results[0].spans, transfers)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure.with_traceback(None)

    def control(self, message: Control) -> None:
        self._num_commands += 1
        self._tell(Command(self._num_commands, message))
        for member in self._members:
            while self._next_reply(member) != Obeyed(self._num_commands):
                pass

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child shares the sockets, and must leave them.
            return
        self._is_closing = True
        try:
            if self._is_started and self._failure is None:
                self._outbox.put(encode_order(Close()))
                deadline = time.monotonic() + self._close_seconds
                for member in self._members:
                    member.gone.wait(deadline - time.monotonic())
        finally:
            self._end(EngineStoppedError("the engine is closed"))

    def _tell(self, order: object) -> None:
        self.check()
        self._outbox.put(encode_order(order))

    def _gather(self, members: Sequence[Member], kind: type[_T]) -> list[_T]:
        replies = []
        for member in members:
            reply = self._next_reply(member)
            assert isinstance(reply, kind), f"{member.name} sent a {type(reply).__name__}"
            replies.append(reply)
        return replies

    def _next_reply(self, member: Member) -> object:
        self.check()
        reply = member.replies.get()
        self.check()
        return reply

    def _broadcast(self) -> None:
        while (data := self._outbox.get()) is not None:
            for member in self._members:
                member.link.send_encoded(data)

    def _hear(self, member: Member, message: object) -> None:
        match message:
            case Logged(logger, level, text):
                logging.getLogger(logger).log(level, "In %s: %s", member.name, text)
            case Failed(cause) | Unreadable(cause):
                self._end(self._explain(member, cause))
            case Lost():
                member.gone.set()
                if self._failure is None and not self._is_closing:
                    self._end(EngineStoppedError(f"{member.name} {member.process.exit_reason()}"))
            case _:
                member.replies.put(message)

    def _explain(self, member: Member, cause: TokenmillError | str) -> TokenmillError:
        if isinstance(cause, str | EngineStoppedError) or self._is_started:
            return EngineStoppedError(f"{member.name} failed: {cause}")
        cause.add_note(f"Raised by {member.name}.")
        return cause

    def _end(self, cause: TokenmillError) -> None:
        """Whichever thread calls it, no process is left when it returns."""
        with self._ending, contextlib.ExitStack() as processes:
            if self._failure is not None:
                return
            self._failure = cause
            self._outbox.put(None)
            for member in self._members:
                processes.callback(member.process.stop)
                member.link.close()
                member.replies.put(Lost())
