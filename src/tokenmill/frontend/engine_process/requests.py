"""Pickles requests so that the large objects which they share cross once, and stay shared."""

import dataclasses
import io
import pickle
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from tokenmill.frontend.engine_process.protocol import Abort, Add, Batched, DropAdapter
from tokenmill.frontend.generate.recipes import Packed, pack
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.request import EngineRequest

Queued: TypeAlias = tuple[EngineRequest, TokenConstraint | None] | Abort

_MOST_SHARED_REQUESTS = 256
_MOST_SHARED_BYTES = 2**24


class RequestWriter:
    """One pickler writes many requests, and its memo knows their images, prompts and settings.

    Both sides hold all that is in the memo, so it is cleared now and then. An adapter is larger
    and lives longer: the reader keeps it for as long as this process does.
    """

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._pickler = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        self._count = self._size = self._largest = 0
        self._sent_adapters: set[bytes] = set()
        self._freed_adapters: deque[bytes] = deque()
        """The garbage collector adds to it, in any thread."""

    def write(self, queued: Iterable[Queued]) -> list[Batched]:
        messages, has_media = list[Batched](), False
        for each in queued:
            if isinstance(each, Abort):
                messages.append(each)
            else:
                messages += self._write(*each)
                has_media |= bool(each[0].media)
        if has_media:  # An image counts against `max_queued_image_bytes` until it is freed.
            self._start_over()
        return messages

    def _start_over(self) -> None:
        self._pickler.clear_memo()
        self._count = self._size = self._largest = 0

    def _write(
        self, request: EngineRequest, constraint: TokenConstraint | None
    ) -> Iterator[Batched]:
        while self._freed_adapters:
            self._sent_adapters.remove(digest := self._freed_adapters.popleft())
            yield DropAdapter(digest)
        if adapter := request.adapter:
            request = dataclasses.replace(request, adapter=None)
            if adapter.digest not in self._sent_adapters:
                self._sent_adapters.add(adapter.digest)
                weakref.finalize(adapter, self._freed_adapters.append, adapter.digest)
                yield adapter
        # The largest does not count, or each choice of a large request would start over.
        if self._size - self._largest > _MOST_SHARED_BYTES or self._count == _MOST_SHARED_REQUESTS:
            self._start_over()
        self._pickler.dump((request, adapter and adapter.digest, constraint and pack(constraint)))
        message = Add(self._file.getvalue(), not self._count)
        _refill(self._file, b"")
        self._count += 1
        self._size += len(message.pickled)
        self._largest = max(self._largest, len(message.pickled))
        yield message


class RequestReader:
    """It must get every message of its writer, in order."""

    def __init__(self) -> None:
        self.adapters: dict[bytes, Adapter] = {}
        self._file = io.BytesIO()
        self._unpickler = pickle.Unpickler(self._file)

    def read(self, message: Add) -> tuple[EngineRequest, Packed | None]:
        if message.starts_over:
            self._unpickler = pickle.Unpickler(self._file)
        _refill(self._file, message.pickled)
        request, digest, constraint = self._unpickler.load()
        if digest is not None:
            request = dataclasses.replace(request, adapter=self.adapters[digest])
        return request, constraint


def _refill(file: io.BytesIO, data: bytes) -> None:
    file.seek(0)
    file.truncate(file.write(data))
    file.seek(0)
