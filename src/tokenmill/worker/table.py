"""The worker's copy of the running requests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.batch import NONE
from tokenmill.backends.noise import seed_key
from tokenmill.messages.request import EngineRequest, RequestId
from tokenmill.messages.step import Admission, Span, Spans
from tokenmill.worker.edits import LogitEdits

_COLDEST = 1e-30
"""A temperature below this would not survive as a float32, and samples as this one does."""


@dataclass(slots=True)
class Entry:
    request: EngineRequest
    row: int
    """Its row of the table's arrays, from admission to release."""
    tokens: list[int]
    """The prompt, then the reply so far."""
    slot: int
    uses_long_rope: bool
    num_blocks: list[int]
    """The length of each KV cache group's block table."""
    mrope_lag: int = 0
    """That of all its media together."""
    sampler_row: int = NONE
    """The row that sampled its token in the latest step."""
    edits: LogitEdits | None = None
    """Made when it is first sampled, if it has any."""
    num_counted: int = 0
    """How many of its tokens the penalties have counted."""


class RequestTable:
    """The settings lie in arrays by row, so that a step gathers them without a loop."""

    def __init__(self, num_groups: int, max_requests: int, max_blocks: int) -> None:
        self.block_tables = np.zeros((num_groups, max_requests, max_blocks), np.int32)
        self.ints = np.zeros((3, max_requests), np.int32)
        """`num_top`, `top_k`, and whether the request has edits or penalties."""
        self.floats = np.zeros((3, max_requests), np.float32)
        """The temperature, `min_p` and `top_p`."""
        self.seed_keys = np.zeros(max_requests, np.uint64)
        self._entries: dict[RequestId, Entry] = {}
        self._free_rows = list(reversed(range(max_requests)))

    def admit(self, admission: Admission) -> None:
        request, output, slot, uses_long_rope = admission
        row, sampling = self._free_rows.pop(), request.sampling
        self._entries[request.id] = Entry(
            request,
            row,
            [*request.prompt, *output],
            NONE if slot is None else slot,
            uses_long_rope,
            [0] * len(self.block_tables),
            sum(placed.media.mrope_lag for placed in request.media),
        )
        has_edits = bool(sampling.penalizes or sampling.logit_bias or request.min_tokens)
        temperature = sampling.temperature and min(max(sampling.temperature, _COLDEST), 1e30)
        self.ints[:, row] = _num_top(request), min(sampling.top_k, 2**31 - 1), has_edits
        self.floats[:, row] = temperature, sampling.min_p, sampling.top_p
        self.seed_keys[row] = seed_key(sampling.seed)

    def release(self, request_id: RequestId) -> None:
        self._free_rows.append(self._entries.pop(request_id).row)

    def entry(self, request_id: RequestId) -> Entry:
        return self._entries[request_id]

    def update(self, span: Span) -> Entry:
        """Add the span's new tokens and blocks to its request's entry, and return that."""
        entry = self._entries[span.request_id]
        entry.tokens += span.new_tokens
        self._grow(entry, span.new_blocks)
        return entry

    def update_decodes(self, spans: Spans) -> list[Entry]:
        """`update` for the plain decodes."""
        entries = list(map(self._entries.__getitem__, spans.request_ids))
        for entry, token in zip(entries, spans.new_tokens, strict=True):
            entry.tokens.append(token)
        for index, new_blocks in spans.new_blocks.items():
            self._grow(entries[index], new_blocks)
        return entries

    def clear(self) -> None:
        self._entries.clear()
        self._free_rows = list(reversed(range(self.block_tables.shape[1])))

    def _grow(self, entry: Entry, new_blocks: Sequence[Sequence[int]]) -> None:
        for group, blocks in enumerate(new_blocks):
            start = entry.num_blocks[group]
            self.block_tables[group, entry.row, start : start + len(blocks)] = blocks
            entry.num_blocks[group] += len(blocks)


def _num_top(request: EngineRequest) -> int:
    if request.logprobs is None:
        return NONE
    return max(request.logprobs, request.listing.depth if request.listing else 0)
