"""Keeps the engine full from a stream of requests, and writes their records in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus

from tokenmill.batch.answers import answer
from tokenmill.batch.records import Record, make_record
from tokenmill.batch.requests import BatchRequest
from tokenmill.errors import EngineStoppedError, OverloadedError
from tokenmill.server.apis.common.served import ServedModel
from tokenmill.server.http.context import RequestContext, current_request
from tokenmill.server.http.errors import ApiError, as_api_error

logger = logging.getLogger(__name__)

MAX_BYTES = 2**25
"""The limit on the lines in progress and the records that wait for an earlier one."""
_TASK_BYTES = 1024
_RETRY_SECONDS = 0.01


class Window:
    def __init__(self, served: ServedModel, write: Callable[[int, Record], None]) -> None:
        """`write` takes the number of a request's line, and its record."""
        self._served, self._write = served, write
        args = served.llm.args
        # Twice what can run, so that a sequence is ready to take each place that falls free.
        self._max_sequences = 2 * args.max_num_seqs * args.data_parallel_size
        self._tasks: deque[asyncio.Task[tuple[int, Record | None]]] = deque()
        self._ended = asyncio.Event()
        self._num_bytes = 0
        self._num_retrying = 0
        self.num_unserved = 0
        """Requests that got a 503. That is no fault of theirs, so they get no record."""

    async def run(self, requests: Iterable[BatchRequest], is_ready: Callable[[], bool]) -> None:
        """If the engine stops, that is raised and not recorded, so the next run tries again.

        Taking a request blocks the loop unless `is_ready`, so until then the others are served.
        """
        try:
            for request in requests:
                while self._tasks and self._is_full():
                    await self._await_end()
                self._num_bytes += _TASK_BYTES + request.size
                self._tasks.append(asyncio.create_task(self._record(request)))
                self._tasks[-1].add_done_callback(lambda _: self._ended.set())
                await asyncio.sleep(0)  # It takes its places in the queue, or is turned away.
                self._write_ready()
                while self._tasks and not is_ready():
                    await asyncio.wait([self._tasks[0]], timeout=_RETRY_SECONDS)
                    self._write_ready()
            while self._tasks:
                await self._await_end()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _is_full(self) -> bool:
        return (
            self._num_retrying > 0
            or self._num_bytes >= MAX_BYTES
            or self._served.llm.num_unfinished >= self._max_sequences
        )

    async def _await_end(self) -> None:
        await self._ended.wait()
        self._ended.clear()
        self._write_ready()

    def _write_ready(self) -> None:
        while self._tasks and self._tasks[0].done():
            line, record = self._tasks.popleft().result()
            self._num_bytes -= _TASK_BYTES
            if record:
                self._num_bytes -= len(record.data)
                self._write(line, record)

    async def _record(self, request: BatchRequest) -> tuple[int, Record | None]:
        current_request.set(RequestContext(request.digest, {}))
        result = await self._result(request)
        self._num_bytes -= request.size
        if isinstance(result, ApiError) and result.status == HTTPStatus.SERVICE_UNAVAILABLE:
            logger.warning("Line %d is left for the next run: %s", request.line, result.message)
            self.num_unserved += 1
            return request.line, None
        record = make_record(request, result)
        self._num_bytes += len(record.data)
        return request.line, record

    async def _result(self, request: BatchRequest) -> Mapping[str, object] | ApiError:
        if isinstance(request.call, ApiError):
            return request.call
        while True:
            try:
                return await answer(self._served, request.call)
            except OverloadedError:
                pass
            except Exception as cause:
                if isinstance(cause, EngineStoppedError) and not self._served.llm.is_running:
                    raise
                error = as_api_error(cause)
                if error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                    logger.exception("Line %d failed", request.line)
                return error
            self._num_retrying += 1
            await asyncio.sleep(_RETRY_SECONDS)
            self._num_retrying -= 1
