"""Keeps the engine full from a stream of requests, and writes their records in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from tokenmill.batch.answers import answer
from tokenmill.batch.journal import Record, make_record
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
    def __init__(self, served: ServedModel, write: Callable[[Record], None]) -> None:
        self._served, self._write = served, write
        args = served.llm.args
        # Twice what can run, so that a sequence is ready to take each place that falls free.
        self._max_sequences = 2 * args.max_num_seqs * args.data_parallel_size
        self._tasks: deque[asyncio.Task[Record]] = deque()
        self._ended = asyncio.Event()
        self._num_bytes = 0
        self._num_retrying = 0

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
            record = self._tasks.popleft().result()
            self._num_bytes -= _TASK_BYTES + len(record.data)
            self._write(record)

    async def _record(self, request: BatchRequest) -> Record:
        current_request.set(RequestContext(request.digest, {}))
        record = make_record(request, await self._result(request))
        self._num_bytes += len(record.data) - request.size
        return record

    async def _result(self, request: BatchRequest) -> Mapping[str, object] | ApiError:
        if isinstance(request.call, ApiError):
            return request.call
        while True:
            try:
                return await answer(self._served, request.call)
            except OverloadedError:
                pass
            except EngineStoppedError:
                raise
            except Exception as cause:
                error = as_api_error(cause)
                if error.status >= 500:
                    logger.exception("Line %d failed", request.line)
                return error
            self._num_retrying += 1
            await asyncio.sleep(_RETRY_SECONDS)
            self._num_retrying -= 1
