"""Flattens a step's spans into the arrays that a backend takes."""

from array import array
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
    SamplingBatch,
)
from tokenmill.backends.noise import noise_key
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.errors import ConfigError
from tokenmill.messages.media import overlapping
from tokenmill.messages.request import EngineRequest
from tokenmill.messages.step import Span, TokenMask
from tokenmill.worker.edits import LogitEdits
from tokenmill.worker.table import Entry

_NO_MASKS = np.zeros((0, 0), np.uint32)
_COLDEST = 1e-30
"""A temperature below this would not survive as a float32, and samples as this one does."""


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

    def __init__(self, inputs: Sequence[Input], pending_token: Callable[[int], int]) -> None:
        """`pending_token` gives the id that stands for what a row of the previous run sampled."""
        self._pending_token = pending_token
        self._declared: dict[Input, list[int]] = {given: [] for given in inputs}
        self._token_ids: list[int] = []
        self._positions: list[int] = []
        self._token_types: list[int] = []
        self._lora_slots: list[int] = []
        self._span_offsets = [0]
        self._span_tables: list[int] = []
        self._ints: list[tuple[int, int, int, int, int]] = []
        """Per row: the token's index, the target, `num_top`, `top_k` and the mask's index."""
        self._floats: list[tuple[float, float, float]] = []
        """Per row: the temperature, `min_p` and `top_p`."""
        self._noise_keys: list[int] = []
        self._edit_offsets = [0]
        self._edit_tokens = array("i")
        self._edit_values = array("f")
        self._masks: list[TokenMask] = []
        self._first_timestamps: dict[int, int] = {}
        """By row."""

    def add(self, entry: Entry, span: Span, masks: Sequence[TokenMask] | None) -> range:
        """Append a span, and return its rows that sample."""
        start, end, tokens = span.start, span.end, entry.tokens
        index_of_position = len(self._token_ids) - start
        self._token_ids += tokens[start:end]
        if span.drafts:
            self._token_ids += span.drafts[max(0, start - len(tokens)) :]
        elif end > len(tokens):
            self._token_ids.append(self._pending_token(entry.sampler_row))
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
        for given, values in self._declared.items():
            values += _INPUTS[given](entry, span)
        self._span_offsets.append(len(self._token_ids))
        self._span_tables.append(entry.row)
        for position in span.scored:
            self._score(index_of_position + position, entry, tokens[position + 1])

        entry.sampler_row = first_row = len(self._ints)
        if span.samples:
            num_top = _num_top(entry.request)
            first = max(start, end - 1 - len(span.drafts))
            for count, position in enumerate(range(first, first + len(masks) if masks else end)):
                edits = entry.edits
                if span.drafts and edits.penalizes:
                    edits = edits.after(span.drafts[: position + 1 - len(tokens)])
                mask = masks[count] if masks else None
                self._sample(
                    index_of_position + position, entry, position + 1, edits, mask, num_top
                )
        return range(first_row, len(self._ints))

    def add_draft(self, entry: Entry, position: int, token: int, edits: LogitEdits) -> None:
        """Append one position of a draft head, which samples and scores the token after next.

        A head's only declared inputs are `MROPE_POSITIONS`.
        """
        self._sample(len(self._token_ids), entry, position + 2, edits, None, num_top=0)
        self._token_ids.append(token)
        self._positions.append(position)
        self._token_types.append(0)
        self._lora_slots.append(NONE)
        for given, values in self._declared.items():
            values += _mrope_positions(MROPE_POSITIONS.index(given), entry, position, position + 1)
        self._span_offsets.append(len(self._token_ids))
        self._span_tables.append(entry.row)

    def build(self, block_tables: Ints) -> tuple[ForwardBatch[Ints], SamplingBatch]:
        ints = np.array(self._ints, np.int32).reshape(-1, 5).T.copy()
        floats = np.array(self._floats, np.float32).reshape(-1, 3).T.copy()
        slots = np.array(self._lora_slots, np.int32)
        batch = ForwardBatch(
            token_ids=np.array(self._token_ids, np.int32),
            positions=np.array(self._positions, np.int32),
            token_types=np.array(self._token_types, np.int32),
            lora_slots=slots,
            span_offsets=np.array(self._span_offsets, np.int32),
            span_tables=np.array(self._span_tables, np.int32),
            block_tables=block_tables,
            logit_rows=ints[0],
            logit_slots=slots[ints[0]],
            **{given.name: np.array(rows, np.int32) for given, rows in self._declared.items()},
        )
        sampling = SamplingBatch(
            targets=ints[1],
            num_top=ints[2],
            top_ks=ints[3],
            mask_rows=ints[4],
            temperatures=floats[0],
            min_ps=floats[1],
            top_ps=floats[2],
            noise_keys=np.array(self._noise_keys, np.uint64),
            edit_offsets=np.array(self._edit_offsets, np.int32),
            edit_tokens=np.array(self._edit_tokens, np.int32),
            edit_values=np.array(self._edit_values, np.float32).reshape(-1, 2),
            masks=np.stack(self._masks) if self._masks else _NO_MASKS,
        )
        if firsts := self._first_timestamps:
            rows = [firsts.get(row, 0) for row in range(len(self._ints))]
            sampling = sampling._replace(first_timestamps=np.array(rows, np.int32))
        return batch, sampling

    def _score(self, index: int, entry: Entry, target: int) -> None:
        self._ints.append((index, target, entry.request.prompt_logprobs or 0, 0, NONE))
        self._floats.append((0.0, 0.0, 1.0))
        self._noise_keys.append(0)
        self._edit_offsets.append(len(self._edit_tokens))

    def _sample(
        self,
        index: int,
        entry: Entry,
        position: int,
        edits: LogitEdits,
        mask: TokenMask | None,
        num_top: int,
    ) -> None:
        sampling = entry.request.sampling
        mask_row = NONE
        if mask is not None:
            mask_row = len(self._masks)
            self._masks.append(mask)
            if sampling.first_timestamp:
                self._first_timestamps[len(self._ints)] = sampling.first_timestamp
        self._ints.append((index, NONE, num_top, min(sampling.top_k, 2**31 - 1), mask_row))
        temperature = sampling.temperature and min(max(sampling.temperature, _COLDEST), 1e30)
        self._floats.append((temperature, sampling.min_p, sampling.top_p))
        self._noise_keys.append(noise_key(sampling.seed, position) if temperature else 0)
        edits.append_to(self._edit_tokens, self._edit_values, position)
        self._edit_offsets.append(len(self._edit_tokens))


def _num_top(request: EngineRequest) -> int:
    if request.logprobs is None:
        return NONE
    return max(request.logprobs, request.listing.depth if request.listing else 0)
