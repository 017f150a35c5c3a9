"""Flattens a step's spans into the arrays that a backend takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tokenmill.backends.batch import (
    MEDIA_ENDS,
    MROPE_POSITIONS,
    NONE,
    STATE_SOURCES,
    STATE_TARGETS,
    TEXT_STARTS,
    USES_LONG_ROPE,
    ForwardBatch,
    Input,
    Ints,
)
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.errors import ConfigError
from tokenmill.messages.media import overlapping
from tokenmill.messages.step import Span, Spans
from tokenmill.worker.sampling import LogitRows
from tokenmill.worker.table import Entry, RequestTable


def _state_source(entry: Entry, span: Span) -> list[int]:
    assert span.state is not None
    return [NONE if span.state.source is None else span.state.source]


def _state_targets(entry: Entry, span: Span) -> list[int]:
    assert span.state is not None
    targets = [NONE] * (span.end - span.start)
    for count, slot in span.state.targets:
        targets[count - 1 - span.start] = slot
    return targets


def _media_ends(entry: Entry, span: Span) -> list[int]:
    ends = [0] * (span.end - span.start)
    for placed in overlapping(entry.request.media, span.start, span.end):
        first, stop = max(placed.start - span.start, 0), placed.end - span.start
        ends[first:stop] = [placed.end] * (stop - first)
    return ends


def _mrope_positions(axis: int, entry: Entry, start: int, end: int) -> Iterable[int]:
    media = entry.request.media
    if not media or media[-1].end <= start:
        return range(start - entry.mrope_lag, end - entry.mrope_lag)
    positions: list[int] = []
    lag = 0
    for placed in media:
        if placed.start < end and start < placed.end:
            positions += range(start - lag, placed.start - lag)
            first, start = max(start, placed.start), min(end, placed.end)
            origin, columns = placed.start - lag, placed.media.grid[1]
            within = range(first - placed.start, start - placed.start)
            positions += (origin + (0, *divmod(index, columns))[axis] for index in within)
        if placed.end <= start:
            lag += placed.media.mrope_lag
    return [*positions, *range(start - lag, end - lag)]


def _mrope_axis(axis: int) -> Callable[[Entry, Span], Iterable[int]]:
    return lambda entry, span: _mrope_positions(axis, entry, span.start, span.end)


def _text_starts(entry: Entry, span: Span) -> list[int]:
    end = entry.request.media[0].end
    return [end + -end % BLOCK_SIZE] * (span.end - span.start)


_INPUTS: Mapping[Input, Callable[[Entry, Span], Iterable[int]]] = {
    USES_LONG_ROPE: lambda entry, span: [entry.uses_long_rope] * (span.end - span.start),
    STATE_SOURCES: _state_source,
    STATE_TARGETS: _state_targets,
    MEDIA_ENDS: _media_ends,
    **{given: _mrope_axis(axis) for axis, given in enumerate(MROPE_POSITIONS)},
    TEXT_STARTS: _text_starts,
}
"""For each input that a model may declare, a span's share of it."""


def check_inputs(model: str, inputs: Sequence[Input]) -> None:
    if unknown := [given.name for given in inputs if given not in _INPUTS]:
        raise ConfigError(
            f"{model} declares inputs that no request supplies: {', '.join(unknown)}. "
            f"The known ones are {', '.join(given.name for given in _INPUTS)}"
        )


class BatchBuilder:
    """Logit rows come in the order of the spans, a span's scored rows before its sampled ones."""

    def __init__(
        self, table: RequestTable, inputs: Sequence[Input], pending_token: Callable[[Entry], int]
    ) -> None:
        """`pending_token` gives the id that stands for what the previous run samples."""
        self.rows = LogitRows(table)
        self._block_tables = table.block_tables
        self._pending_token = pending_token
        self._declared: dict[Input, list[int]] = {given: [] for given in inputs}
        self._token_ids: list[int] = []
        self._positions: list[int] = []
        self._token_types: list[int] = []
        self._lora_slots: list[int] = []
        self._span_offsets = [0]
        self._span_tables: list[int] = []
        self._logit_rows: list[int] = []

    def add_decodes(self, entries: Sequence[Entry], spans: Spans) -> None:
        """`add` for the plain decodes, before any other span."""
        count, rows = len(entries), self.rows
        self._token_ids += spans.new_tokens
        for row, (entry, position) in enumerate(zip(entries, spans.positions, strict=True)):
            if position == len(entry.tokens):
                token = self._token_ids[row] = self._pending_token(entry)
                rows.recent[row] = (token,)
            entry.sampler_row = row
        self._positions += spans.positions
        self._token_types += [0] * count
        self._lora_slots += [entry.slot for entry in entries]
        self._span_offsets += range(1, count + 1)
        self._span_tables += [entry.row for entry in entries]
        self._logit_rows += range(count)
        rows.entries += entries
        rows.positions += [position + 1 for position in spans.positions]
        for row in range(count) if self._declared else ():
            self._declare(entries[row], spans.decode(row))

    def add(self, entry: Entry, span: Span) -> range:
        """Append a span, and return its rows that sample."""
        start, end, tokens, rows = span.start, span.end, entry.tokens, self.rows
        index_of_position, recent = len(self._token_ids) - start, span.drafts
        if end - len(recent) > len(tokens):
            recent = (self._pending_token(entry), *recent)
        self._token_ids += tokens[start:end]
        self._token_ids += recent[max(0, start - len(tokens)) :]
        if (media := entry.request.media) and start < media[-1].end:
            for placed in overlapping(media, start, end):
                first, stop = max(start, placed.start), min(end, placed.end)
                at = index_of_position + first
                self._token_ids[at : at + stop - first] = [0] * (stop - first)
        self._positions += range(start, end)
        if (second_text := entry.request.second_text) is None:
            self._token_types += [0] * (end - start)
        else:
            self._token_types += (position >= second_text for position in range(start, end))
        self._lora_slots += [entry.slot] * (end - start)
        self._declare(entry, span)
        self._span_offsets.append(len(self._token_ids))
        self._span_tables.append(entry.row)
        if scored := span.scored:
            self._logit_rows += (index_of_position + position for position in scored)
            rows.add_scored(entry, range(scored.start + 1, scored.stop + 1))

        first_row = len(self._logit_rows)
        if span.samples:  # A step's other programs, such as cross-attention's, leave the row alone.
            entry.sampler_row = first_row
            for position in range(max(start, end - 1 - len(span.drafts)), end):
                self._logit_rows.append(index_of_position + position)
                rows.add(entry, position + 1, recent[: position + 1 - len(tokens)])
        return range(first_row, len(self._logit_rows))

    def add_draft(self, entry: Entry, position: int, recent: Sequence[int]) -> None:
        """Append one position of a draft head, which takes the last of the `recent` tokens and
        samples the next. A head's only declared inputs are `MROPE_POSITIONS`."""
        self.rows.add(entry, position + 2, recent)
        self._logit_rows.append(len(self._token_ids))
        self._token_ids.append(recent[-1])
        self._positions.append(position)
        self._token_types.append(0)
        self._lora_slots.append(NONE)
        for given, values in self._declared.items():
            values += _mrope_positions(MROPE_POSITIONS.index(given), entry, position, position + 1)
        self._span_offsets.append(len(self._token_ids))
        self._span_tables.append(entry.row)

    def build(self) -> ForwardBatch[Ints]:
        slots = np.array(self._lora_slots, np.int32)
        logit_rows = np.array(self._logit_rows, np.int32)
        return ForwardBatch(
            token_ids=np.array(self._token_ids, np.int32),
            positions=np.array(self._positions, np.int32),
            token_types=np.array(self._token_types, np.int32),
            lora_slots=slots,
            span_offsets=np.array(self._span_offsets, np.int32),
            span_tables=np.array(self._span_tables, np.int32),
            block_tables=self._block_tables,
            logit_rows=logit_rows,
            logit_slots=slots[logit_rows],
            **{given.name: np.array(rows, np.int32) for given, rows in self._declared.items()},
        )

    def _declare(self, entry: Entry, span: Span) -> None:
        for given, values in self._declared.items():
            values += _INPUTS[given](entry, span)
