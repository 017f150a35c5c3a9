"""The worker's copy of the running requests."""

from dataclasses import dataclass

import numpy as np

from tokenmill.backends.batch import NONE
from tokenmill.messages.request import EngineRequest, RequestId
from tokenmill.messages.step import Admission, Span
from tokenmill.worker.edits import LogitEdits


@dataclass(slots=True)
class Entry:
    request: EngineRequest
    row: int
    """Its row of the block tables, from admission to release."""
    tokens: list[int]
    """The prompt, then the reply so far."""
    edits: LogitEdits
    slot: int
    uses_long_rope: bool
    num_blocks: list[int]
    """The length of each KV cache group's block table."""
    mrope_lag: int = 0
    """That of all its media together."""
    sampler_row: int = NONE
    """The row that sampled its token in the latest step."""

    def extend(self, tokens: tuple[int, ...]) -> None:
        self.tokens += tokens
        if self.edits.penalizes:
            for token in tokens:
                self.edits.record(token)


class RequestTable:
    def __init__(self, num_groups: int, max_requests: int, max_blocks: int) -> None:
        self.block_tables = np.zeros((num_groups, max_requests, max_blocks), np.int32)
        self._entries: dict[RequestId, Entry] = {}
        self._free_rows = list(reversed(range(max_requests)))

    def admit(self, admission: Admission) -> None:
        request, output, slot, uses_long_rope = admission
        entry = self._entries[request.id] = Entry(
            request,
            self._free_rows.pop(),
            list(request.prompt),
            LogitEdits(request),
            NONE if slot is None else slot,
            uses_long_rope,
            [0] * len(self.block_tables),
            sum(placed.media.mrope_lag for placed in request.media),
        )
        entry.extend(output)

    def release(self, request_id: RequestId) -> None:
        self._free_rows.append(self._entries.pop(request_id).row)

    def entry(self, request_id: RequestId) -> Entry:
        return self._entries[request_id]

    def update(self, span: Span) -> Entry:
        """Add the span's new tokens and blocks to its request's entry, and return that."""
        entry = self._entries[span.request_id]
        entry.extend(span.new_tokens)
        for group, blocks in enumerate(span.new_blocks):
            start = entry.num_blocks[group]
            self.block_tables[group, entry.row, start : start + len(blocks)] = blocks
            entry.num_blocks[group] += len(blocks)
        return entry

    def clear(self) -> None:
        self._entries.clear()
        self._free_rows = list(reversed(range(self.block_tables.shape[1])))
