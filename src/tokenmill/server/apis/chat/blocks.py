"""The base of the writers for responses and Anthropic's messages, whose replies are block lists."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Generic, TypeAlias, TypeVar

from fastapi import Response

from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Event
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate
from tokenmill.server.http.errors import ApiError, report_in_stream
from tokenmill.server.http.transport import EventStream, json_response, named_event

_Reply = TypeVar("_Reply", bound=Mapping[str, object])

WireEvent: TypeAlias = dict[str, object]
"""It refers to the reply as it grows, so it must be encoded before the next is made."""


class BlockWriter(ABC, Generic[_Reply]):
    """A block is reasoning, text or one call. Streaming builds the reply, so one path does both."""

    def __init__(self, job: ChatJob, reply: _Reply) -> None:
        self._job = job
        self._reply = reply
        self._previous: Event | None = None
        self._pieces: list[str] = []

    async def respond(self, *, stream: bool) -> Response:
        if stream:
            return EventStream(self._events(), lambda: map(self._encode, self._heartbeat()))
        async with aclosing(self._job.updates()) as updates:
            async for update in updates:
                for _ in self._write(update):
                    pass
        return json_response(self._reply)

    async def _events(self) -> AsyncGenerator[bytes, None]:
        """An update's events go out together, since each write costs a system call."""
        data = b""
        try:
            if opening := b"".join(map(self._encode, self._begin())):
                yield opening
            async with aclosing(self._job.updates()) as updates:
                async for update in updates:
                    for event in self._write(update):
                        data += self._encode(event)
                    if data:
                        yield data
                        data = b""
        except Exception as error:
            yield data + b"".join(map(self._encode, self._fail(report_in_stream(error))))

    def _write(self, update: ChoiceUpdate) -> Iterator[WireEvent]:
        for piece in update.events:
            if _starts_block(self._previous, piece):
                yield from self._end_block(cut=False)
                yield from self._open(piece)
            if not isinstance(piece, CallStart):
                self._pieces.append(piece.text)
                yield from self._add(piece.text)
            self._previous = piece
        if update.finish_reason is not None:
            yield from self._end_block(cut=update.finish_reason == "length")
            yield from self._finish(update)

    def _end_block(self, *, cut: bool) -> Iterator[WireEvent]:
        if self._previous is not None:
            yield from self._close("".join(self._pieces), cut=cut)
        self._pieces.clear()

    def _encode(self, event: WireEvent) -> bytes:
        return named_event(event)

    def _begin(self) -> Iterable[WireEvent]:
        """What a stream sends before the model has run. It changes nothing in the reply."""
        return ()

    @abstractmethod
    def _heartbeat(self) -> Iterable[WireEvent]:
        """What breaks a long silence. It changes nothing in the reply."""

    @abstractmethod
    def _open(self, first: Event) -> Iterable[WireEvent]:
        """Append an empty block of the kind that `first` belongs in."""

    @abstractmethod
    def _add(self, text: str) -> Iterable[WireEvent]:
        """Announce a piece of the last block."""

    @abstractmethod
    def _close(self, text: str, *, cut: bool) -> Iterable[WireEvent]:
        """Fill the last block with all its text. If `cut`, the model had not finished it."""

    @abstractmethod
    def _finish(self, last: ChoiceUpdate) -> Iterable[WireEvent]: ...

    @abstractmethod
    def _fail(self, error: ApiError) -> Iterable[WireEvent]: ...


def _starts_block(previous: Event | None, event: Event) -> bool:
    if isinstance(event, CallStart | Arguments):
        return isinstance(event, CallStart)
    return type(event) is not type(previous)
