"""Lets work in a thread end early when nobody waits for it any more."""

from collections.abc import Callable
from contextvars import ContextVar

cancellation_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
"""Set by whoever hands work to a thread. It raises once that work is no longer wanted."""


def check_cancelled() -> None:
    """Call it in every loop whose length a request decides, and let its exception pass."""
    cancellation_check.get()()
