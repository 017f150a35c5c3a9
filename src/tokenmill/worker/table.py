"""The worker's copy of the running requests."""

from dataclasses import dataclass

import numpy as np

from tokenmill.messages.request import EngineRequest, RequestId
from tokenmill.messages.step import Admission
from tokenmill.worker.edits import LogitEdits


@dataclass(slots=True)
class Entry:
    request: EngineRequest
    row: int
    """Its row of the block tables, from admission to release."""
    tokens: list[int]
    """The prompt, then the reply so far."""
    edits: LogitEdits
    num_blocks: int = 0

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.edits.record(token)


class RequestTable:
    def __init__(self, max_requests: int, max_blocks_per_request: int) -> None:
        self.block_tables = np.zeros((max_requests, max_blocks_per_request), np.int32)
        self._entries: dict[RequestId, Entry] = {}
        self._free_rows = list(reversed(range(max_requests)))

    def __getitem__(self, request_id: RequestId) -> Entry:
        return self._entries[request_id]

    def admit(self, admission: Admission) -> None:
        request = admission.request
        entry = Entry(request, self._free_rows.pop(), list(request.prompt), LogitEdits(request))
        for token in admission.output:
            entry.append(token)
        self._entries[request.id] = entry

    def release(self, request_id: RequestId) -> None:
        self._free_rows.append(self._entries.pop(request_id).row)

    def add_blocks(self, entry: Entry, blocks: tuple[BlockId, ...]) -> None:
        self.block_tables[entry.row, entry.num_blocks : entry.num_blocks + len(blocks)] = blocks
        entry.num_blocks += len(blocks)

    def clear(self) -> None:
        self._entries.clear()
        self._free_rows = list(reversed(range(len(self.block_tables))))
