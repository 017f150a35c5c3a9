"""Joins jobs, which have several parts, to the engine, which knows single sequences."""

import time
from collections.abc import Iterable

from tokenmill.engine.interface import Engine
from tokenmill.frontend.runtime.beam_search import BeamRounds
from tokenmill.frontend.runtime.job import Job, Part
from tokenmill.frontend.runtime.observation import Tracker
from tokenmill.messages.control import Reset
from tokenmill.messages.request import EngineOutput, RequestId


class Router:
    """Like its engine, it belongs to one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tracker = Tracker()
        self._beams = BeamRounds(engine)
        self._unfinished: dict[RequestId, tuple[Job, int, Part]] = {}

    def add(self, job: Job) -> None:
        for index, part in enumerate(job.parts):
            self._start(job, index, part)
        if job.beam_search is not None:
            self._beams.start(job.beam_search)

    def abort(self, job: Job) -> None:
        ids = [part.sequence.id for part in job.parts]
        ids = [id_ for id_ in ids if self._unfinished.pop(id_, None)]
        self.engine.abort(ids)
        if job.beam_search is not None:
            self._beams.abort(job.beam_search)
        job.abort()
        for id_ in ids:
            self.tracker.end(id_, "abort")

    def deliver(self, outputs: Iterable[EngineOutput]) -> list[Job]:
        """Hand out a step's outputs. Return, once each, the jobs that have news to report."""
        news: dict[Job, None] = {}
        now, is_tracked = time.monotonic(), bool(self.tracker.num_records)
        for output in self._beams.resolve(outputs):
            route = self._unfinished.get(output.request_id)
            if route is None:  # It ended here while this step was already under way.
                continue
            job, index, part = route
            job.update(index, output)
            if is_tracked:
                self.tracker.advance(part, output, now)
            if part.finish_reason is not None:
                del self._unfinished[output.request_id]
                if output.finish_reason is None:  # A stop string, which the engine cannot see.
                    self.engine.abort([output.request_id])
            elif output.finish_reason is not None:
                del self._unfinished[output.request_id]
                self.tracker.follow(output.request_id, part.sequence)
                self._start(job, index, part)
            if job.reportable:
                news[job] = None
        return list(news)

    def reset(self) -> None:
        """Drop every request, from any state."""
        self._unfinished.clear()
        self._beams.clear()
        self.engine.control(Reset())

    def _start(self, job: Job, index: int, part: Part) -> None:
        self._unfinished[part.sequence.id] = job, index, part
        if job.beam_search is None:
            # A fork, so that a grammar's state is freed with its sequence and not its job.
            self.engine.add(part.sequence, part.constraint and part.constraint.fork())
