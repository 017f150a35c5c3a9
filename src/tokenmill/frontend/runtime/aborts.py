"""Aborts unfinished requests by their id, which several may share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class AbortIndex:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._by_id: dict[str | None, set[Callable[[], None]]] = {}
        self._lock = threading.RLock()  # The garbage collector may close a stream at any point.

    @contextmanager
    def watching(self, request_id: str | None, on_abort: Callable[[], None]) -> Iterator[None]:
        callbacks = {on_abort}
        with self._lock:
            callbacks = self._by_id.setdefault(request_id, callbacks)
            callbacks.add(on_abort)
        try:
            yield
        finally:
            with self._lock:
                callbacks.remove(on_abort)
                if not callbacks:
                    self._by_id.pop(request_id, None)

    def abort(self, request_id: str) -> None:
        with self._lock:
            callbacks = list(self._by_id.get(request_id, ()))
        for on_abort in callbacks:
            on_abort()
