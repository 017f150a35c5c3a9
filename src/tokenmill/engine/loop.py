"""The loop that steps an engine in a thread of its own, for `AsyncLLM` and for each replica."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeAlias

from tokenmill.engine.interface import Engine
from tokenmill.errors import EngineStoppedError, TokenmillError
from tokenmill.messages.control import REFUSALS, Control
from tokenmill.messages.request import EngineOutput

_SECONDS_BETWEEN_CHECKS = 0.5

_Call: TypeAlias = tuple[Callable[[Engine], object], Future[None] | None]
_WAKE: _Call = lambda engine: None, None


class Listener(Protocol):
    """Its methods run in the loop's thread."""

    def on_outputs(self, engine: Engine, outputs: list[EngineOutput]) -> None:
        """After each step; and with no outputs after each call, and now and then while idle."""

    def on_stop(self, error: BaseException | None) -> None:
        """Last of all, just before the engine is closed."""


class EngineLoop:
    """The engine belongs to the thread. Any other thread may use this class to reach it."""

    def __init__(self, engine: Engine, listener: Listener, name: str) -> None:
        self._engine = engine
        self._listener = listener
        self._inbox: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._has_ended = False
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    @property
    def busy_since(self) -> float | None:
        """When the oldest unfinished step or call began. None while all is asleep."""
        return min(filter(None, [self._busy_since, self._engine.busy_since]), default=None)

    def call(self, action: Callable[[Engine], object]) -> None:
        """Run `action` between two steps, after all earlier ones. If it raises, the loop fails.

        This takes no lock, so the garbage collector may call it.
        """
        self._inbox.put((action, None))

    def control(self, message: Control) -> Future[None]:
        """`call` for `Engine.control`. It gives `EngineStoppedError` if the loop ends first."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # Whoever stops waiting cannot take the message back.
        self._inbox.put((lambda engine: engine.control(message), done))
        if self._has_ended:
            self._refuse_calls()
        return done

    def wake(self) -> None:
        """Have a sleeping loop look at `Engine.has_work` again."""
        self._inbox.put(_WAKE)

    def stop(self) -> None:
        """Ask the thread to close the engine and end, after the calls so far."""
        self._inbox.put(None)

    def _run(self) -> None:
        failure = None
        try:
            while self._turn():
                pass
        except BaseException as error:
            failure = error
        try:
            self._listener.on_stop(failure)
        finally:
            self._has_ended = True
            self._refuse_calls()
            self._engine.close()
            self._busy_since = None

    def _turn(self) -> bool:
        """Make one call, or else one step, or else sleep. False means stop."""
        engine, call = self._engine, None
        if not (self._inbox.empty() and engine.has_work):
            self._busy_since = None
            try:
                if (call := self._inbox.get(timeout=_SECONDS_BETWEEN_CHECKS)) is None:
                    return False
            except queue.Empty:
                call = lambda engine: engine.check(), None
        self._busy_since = time.monotonic()
        if call is None:
            self._listener.on_outputs(engine, engine.step())
            return True
        if call is _WAKE:
            return True
        action, done = call
        try:
            action(engine)
            self._listener.on_outputs(engine, [])
        except BaseException as error:
            if done is not None and isinstance(error, REFUSALS):
                done.set_exception(error)
                return True
            self._inbox.put(call)  # It is refused with the rest, once the listener knows why.
            raise
        if done is not None:
            done.set_result(None)
        return True

    def _refuse_calls(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (call := self._inbox.get_nowait()) and (done := call[1]):
                    done.set_exception(EngineStoppedError("the engine has stopped"))


def describe(failure: BaseException) -> str:
    return str(failure) if isinstance(failure, TokenmillError) else repr(failure)
