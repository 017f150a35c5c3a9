"""Joins requests, which have `n` choices, to the engine, which knows single sequences."""

from collections.abc import Iterable

from tokenmill.engine.core import Engine
from tokenmill.frontend.generation import Choice, Generation
from tokenmill.messages.request import EngineOutput, RequestId


class Router:
    """Like its engine, it belongs to one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._unfinished: dict[RequestId, tuple[Generation, Choice]] = {}

    def add(self, generation: Generation) -> None:
        if generation.finished:  # Another thread's abort got here first.
            return
        for choice in generation.choices:
            self._unfinished[choice.sequence.id] = generation, choice
            self.engine.add(choice.sequence, choice.constraint)

    def abort(self, generation: Generation) -> None:
        ids = (choice.sequence.id for choice in generation.choices)
        self.engine.abort([id_ for id_ in ids if self._unfinished.pop(id_, None)])
        generation.abort()

    def deliver(self, outputs: Iterable[EngineOutput]) -> list[Generation]:
        """Hand out a step's outputs. Return, once each, the requests that have news to report."""
        news: dict[Generation, None] = {}
        for output in outputs:
            route = self._unfinished.get(output.request_id)
            if route is None:  # It ended here while this step was already under way.
                continue
            generation, choice = route
            generation.update(choice, output)
            if choice.finish_reason is not None:
                del self._unfinished[output.request_id]
                if output.finish_reason is None:  # A stop string, which the engine cannot see.
                    self.engine.abort([output.request_id])
            if generation.reportable:
                news[generation] = None
        return list(news)

    def reset(self) -> None:
        """Drop every request, from any state."""
        self._unfinished.clear()
        self.engine.reset()
