"""The methods of `AsyncLLM` that transcribe. Public."""

import contextvars
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from tokenmill.frontend.asynchronous.base import AsyncBase
from tokenmill.frontend.runtime.observation import Arrival
from tokenmill.frontend.runtime.threads import lane_for_audio
from tokenmill.frontend.speech.job import Transcription
from tokenmill.frontend.types.transcription import Audio, Transcript, TranscriptionParams


class AsyncSpeech(AsyncBase):
    async def transcribe(
        self,
        audio: Audio,
        params: TranscriptionParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> Transcript:
        """As `LLM.transcribe`, for one recording. After `abort` it raises `EngineStoppedError`."""
        async with self._transcribing(audio, params, request_id, priority) as job:
            while await self._engine.next_output(job, lambda: True):
                pass
        return job.take()

    async def transcribe_stream(
        self,
        audio: Audio,
        params: TranscriptionParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[Transcript, None]:
        """The transcript as it grows. The first is empty, and comes once the request is accepted.

        The last is `finished`. Cancelling the reader or closing the generator aborts the request.
        """
        async with self._transcribing(audio, params, request_id, priority) as job:
            job.streams = True
            yield job.blank
            while transcript := await self._engine.next_output(job, job.take):
                yield transcript
        yield job.take()

    @asynccontextmanager
    async def _transcribing(
        self, audio: Audio, params: object, request_id: str | None, priority: int
    ) -> AsyncIterator[Transcription]:
        preparer, arrived_at, aborted = self._speech_preparer(), time.monotonic(), threading.Event()
        params = preparer.check(params)
        arguments = audio, params, preparer.seed_for(params), request_id, priority
        with self.reserve(1):
            with self._aborts.watching(request_id, aborted.set), self._threads.waiting(1):
                job = await self._threads.run(
                    lane_for_audio(audio), lambda: preparer.prepare(*arguments)
                )
            arrival = Arrival(job.blank.request_id, None, contextvars.copy_context(), arrived_at)
            with (
                preparer.holding(job.blank.duration),
                self._running(job, arrival, aborted=aborted.is_set()),
            ):
                yield job
