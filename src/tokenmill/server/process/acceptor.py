"""Accepts connections up to a limit. Further ones wait in the kernel's backlog."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Coroutine

logger = logging.getLogger(__name__)

_ACCEPTS_PER_TURN = 128
_RETRY_SECONDS = 1
_SECONDS_BETWEEN_WARNINGS = 600


class Acceptor:
    """asyncio's own server has no limit: out of descriptors, it logs a traceback for each try."""

    def __init__(
        self,
        listener: socket.socket,
        limit: int,
        serve: Callable[[socket.socket], Coroutine[object, object, None]],
    ) -> None:
        """Starts at once, on the running loop. `serve` returns when its connection has closed."""
        self._listener = listener
        self._limit = limit
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._connections: set[asyncio.Task[None]] = set()
        self._is_paused, self._is_closed = True, False
        self._warned_at = -math.inf
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Close the port. Open connections go on."""
        self._is_closed = True
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        if len(self._connections) >= self._limit:
            self._pause(
                f"{self._limit} are open, which is all that --max-connections and the limit of "
                "open files allow"
            )
        for _ in range(min(self._limit - len(self._connections), _ACCEPTS_PER_TURN)):
            try:
                peer, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # Something else in the process has taken the descriptors.
                self._pause(str(error))
                self._loop.call_later(_RETRY_SECONDS, self._resume)
                return
            task = self._loop.create_task(self._serve(peer))
            self._connections.add(task)
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._connections.remove(task)
        self._resume()

    def _pause(self, cause: str) -> None:
        self._is_paused = True
        self._loop.remove_reader(self._listener)
        if (now := time.monotonic()) - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            logger.warning("New connections have to wait: %s", cause)

    def _resume(self) -> None:
        if self._is_paused and not self._is_closed:
            self._is_paused = False
            self._loop.add_reader(self._listener, self._accept)
