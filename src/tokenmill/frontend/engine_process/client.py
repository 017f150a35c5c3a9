"""The `Engine` that stands for the one in a child process."""

import contextlib
import itertools
import logging
import queue
import socket
import subprocess
import time
from collections.abc import Callable, Iterable

from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import EngineConfig
from tokenmill.errors import EngineStoppedError, TokenmillError
from tokenmill.executor.children import describe_exit, start_child
from tokenmill.executor.links import Link, Lost, Unreadable, encode_portable
from tokenmill.executor.protocol import HEARTBEAT_SECONDS, Ack, Close, Command, Failed, Logged
from tokenmill.frontend.engine_process.protocol import Abort, Heartbeat, Load, Outputs
from tokenmill.frontend.engine_process.requests import Queued, RequestWriter
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.control import Control
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId

_SERVICE = "tokenmill.frontend.engine_process.service"
_MANY_OUTPUTS = 512
"""Streams wait while outputs are delivered, so no further step is added to this many."""
_SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_CLOSE_SECONDS = 90.0
"""More than an engine gives its workers to end their last plans and saves."""


class EngineClient:
    """The child steps by itself. `step` sends it what is queued, and hands out what it has sent.

    `add` and `abort` only queue: their caller holds a lock that streams need, and a send blocks
    while the child does not read.
    """

    config: EngineConfig
    _stats: EngineStats

    def __init__(self) -> None:
        """Starts the process, which imports its modules while the caller prepares to `load`."""
        self.on_work: Callable[[], object] = lambda: None
        """Called in another thread when `has_work` has become true."""
        self._unsent: list[Queued] = []
        self._steps: queue.SimpleQueue[Outputs] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._requests = RequestWriter()
        self._failure: Exception | None = None
        self._busy_since: float | None = None
        self._heard_at = time.monotonic()
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = start_child(_SERVICE, theirs, {})
        self.pid = self._child.pid
        self._link = Link(ours)
        self._link.listen(self._on_message)

    def load(self, args: EngineArgs) -> None:
        """It raises what starting the engine in this process would."""
        config = self._ask(Load(args, logging.getLogger("tokenmill").getEffectiveLevel()))
        assert isinstance(config, EngineConfig)
        self.config = config

    @property
    def has_work(self) -> bool:
        return bool(self._unsent) or not self._steps.empty() or self._failure is not None

    @property
    def busy_since(self) -> float | None:
        if self._failure is not None:
            return None
        is_silent = time.monotonic() - self._heard_at > _SILENCE_SECONDS
        return self._busy_since or (self._heard_at if is_silent else None)

    def stats(self) -> EngineStats:
        """The latest that have come, which may be ahead of `step`."""
        return self._stats

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        self._unsent.append((request, constraint))

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        if ids := list(request_ids):
            self._unsent.append(Abort(ids))

    def step(self) -> list[EngineOutput]:
        """It does not wait, and may give outputs of several steps and of aborted requests."""
        self._flush()
        if self._steps.empty():
            self.check()
            return []
        rows: list[tuple[object, ...]] = []
        while len(rows) < _MANY_OUTPUTS and not self._steps.empty():
            rows += self._steps.get().rows
        return list(map(tuple.__new__, itertools.repeat(EngineOutput), rows))

    def check(self) -> None:
        if self._failure is not None and self._steps.empty():  # Earlier outputs go out first.
            raise self._failure.with_traceback(None)

    def control(self, message: Control) -> None:
        self._flush()
        ack = self._ask(Command(0, message))
        assert isinstance(ack, Ack)
        if ack.refusal:
            raise ack.refusal

    def close(self) -> None:
        self._link.send(Close())
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_CLOSE_SECONDS)
        self.kill()

    def kill(self) -> None:
        """Any thread may call it. The child's own workers end with their links."""
        self._child.kill()
        self._child.wait()
        self._link.close()

    def _flush(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            self._link.send(self._requests.write(unsent))

    def _ask(self, message: object) -> object:
        if self._failure is None:
            self._link.send_encoded(encode_portable(message))
            if (answer := self._answers.get()) is not None:
                return answer
        assert self._failure is not None
        raise self._failure.with_traceback(None)

    def _on_message(self, message: object) -> None:
        self._heard_at = time.monotonic()
        match message:
            case Outputs():
                self._busy_since, self._stats = None, EngineStats(*message.stats)
                self._steps.put(message)
                self.on_work()
            case Heartbeat(busy_since):
                self._busy_since = busy_since
            case Logged(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case Failed(cause) | Unreadable(cause):
                self._fail(EngineStoppedError(cause) if isinstance(cause, str) else cause)
            case OSError():
                self._fail(message)
            case Lost():
                name = f"the engine's process (pid {self.pid})"
                self._fail(EngineStoppedError(f"{name} {describe_exit(self._child)}"))
            case _:
                self._answers.put(message)

    def _fail(self, cause: TokenmillError | OSError) -> None:
        self._failure = self._failure or cause
        self._answers.put(None)
        self.on_work()
