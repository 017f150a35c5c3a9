"""SIGINT and SIGTERM: the first asks for an orderly stop, and the second ends the process."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Self

_SIGNALS = signal.SIGINT, signal.SIGTERM


class StopSignals:
    """A context manager for the main thread.

    Until `drain_with` is called, the first signal raises `SystemExit`, which unwinds the loading.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._drain: Callable[[], None] | None = None

    def drain_with(self, drain: Callable[[], None]) -> None:
        self._drain = drain
        if self.received is not None:  # `SystemExit` was raised where Python ignores it.
            drain()

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received is not None:
            # Workers end by themselves when this process is gone. The default action would not
            # do here, since a container's first process has none.
            os._exit(128 + number)
        self.received = signal.Signals(number)
        if self._drain is None:
            sys.exit(128 + number)
        self._drain()
