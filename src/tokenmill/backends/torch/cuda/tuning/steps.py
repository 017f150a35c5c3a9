"""Made-up steps, for the cases of ops that read spans and a paged cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.batch import ForwardBatch, Shape
from tokenmill.backends.torch.cache import head_dim_of, read_slots, write_slots
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.cuda.padding import decoding_shape, mixed_shape
from tokenmill.backends.torch.cuda.tuning.case import Trial
from tokenmill.config.sections import BLOCK_SIZE

_CONTEXT = 2000
"""Of the first span: enough for attention to split it."""
_FULL_POSITIONS = 1 << 17
"""Of all spans of a full step together."""
_SHARED_SEQUENCE = 9
_NUM_CELLS = 1021
"""A cache repeats this many random tokens. It is prime, so no two tiles hold the same."""


class Span(NamedTuple):
    start: int
    length: int


class Step:
    """Spans with scattered blocks, and then padding, as in a graph. Ints are zero unless named."""

    def __init__(
        self, trial: Trial, label: str, shape: Shape, spans: Sequence[Span], shared_rows: int = 1
    ) -> None:
        self.trial, self.label, self.shared_rows = trial.again(), label, shared_rows
        self.shape, self.spans = shape, spans
        self.tokens = sum(span.length for span in spans)
        """Those that are not padding."""
        counts = [-(-sum(span) // BLOCK_SIZE) for span in spans]
        self._num_blocks = 1 + sum(counts)
        blocks = 1 + np.random.default_rng(0).permutation(sum(counts))
        self._tables = np.zeros((shape.spans, trial.limits.table_width), np.int32)
        for table, own in zip(self._tables, np.split(blocks, np.cumsum(counts)[:-1]), strict=False):
            table[: len(own)] = own
        self.positions = np.zeros(shape.tokens, np.int32)
        self.positions[: self.tokens] = np.concatenate([np.arange(s.start, sum(s)) for s in spans])
        self.offsets = np.full(shape.spans + 1, self.tokens, np.int32)
        self.offsets[: len(spans) + 1] = [0, *itertools.accumulate(s.length for s in spans)]

    def batch(self, group: int, **named: NDArray[np.integer]) -> ForwardBatch[Tensor]:
        tables = np.zeros((group + 1, *self._tables.shape), np.int32)
        tables[group] = self._tables
        blank = np.zeros(self.shape.tokens, np.int32)
        arrays: dict[str, NDArray[np.integer]] = {
            **dict.fromkeys(("token_ids", "token_types", "lora_slots"), blank),
            **dict.fromkeys(("logit_rows", "logit_slots"), blank[: self.shape.rows]),
            "positions": self.positions,
            "span_offsets": self.offsets,
            "span_tables": np.arange(self.shape.spans),
            "block_tables": tables,
            **named,
        }
        return ForwardBatch(**{name: self._on_device(array) for name, array in arrays.items()})

    def cache(self, like: Tensor, deviation: float = 1.0, latent_dim: int = 0) -> Tensor:
        """A pool with a random past, zeros where the step writes, and NaN where none may read."""
        pool = like.new_empty((2, self._num_blocks, *like.shape[2:]))
        pool.view(torch.uint8).fill_(255)
        cells = random_cells(self.trial, _NUM_CELLS, like) * deviation
        past = self._slots([range(span.start) for span in self.spans])
        if len(past):
            for slots in past.tensor_split(list(range(_NUM_CELLS, len(past), _NUM_CELLS))):
                write_slots(pool, slots, cells[:, : len(slots)], latent_dim)
        zeros = cells.new_zeros(2, self.tokens, *cells.shape[2:])
        write_slots(pool, self._own_slots(), zeros, latent_dim)
        return pool

    def written(self, pool: Tensor, latent_dim: int = 0) -> Tensor:
        """The numbers that the step's tokens have in a pool."""
        return read_slots(pool, self._own_slots(), latent_dim)

    def _own_slots(self) -> Tensor:
        return self._slots([range(span.start, sum(span)) for span in self.spans])

    def _slots(self, ranges: Sequence[range]) -> Tensor:
        positions = (np.arange(each.start, each.stop) for each in ranges)
        slots = [
            table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
            for table, at in zip(self._tables, positions, strict=False)
        ]
        return self._on_device(np.concatenate(slots))

    def _on_device(self, array: NDArray[np.integer]) -> Tensor:
        return torch.tensor(array, dtype=torch.int32, device=self.trial.place)


def random_cells(trial: Trial, count: int, pool: Tensor) -> Tensor:
    """[keys and values, `count`, KV heads, head_dim]"""
    return trial.random(count, 2, pool.shape[3], head_dim_of(pool)).transpose(0, 1)


def steps(trial: Trial) -> Iterator[Step]:
    """One that only decodes, and one of a chunk, a token, some drafts and new prompts.

    Both begin with the same token after the same long context, beside short ones.
    """
    rows, limits = trial.rows, trial.limits
    longest = limits.max_model_len
    context = min(_CONTEXT, longest // 2)
    live = rows - (rows > 2 and not trial.is_full)
    if power_of_two(rows) // 2 < limits.max_num_seqs:
        typical = min(context, _FULL_POSITIONS // rows)
        starts = [typical if trial.is_full else 37 * i % 200 % longest for i in range(live - 1)]
        spans = [Span(start, 1) for start in (context, *starts)]
        yield Step(trial, "decoding", decoding_shape(rows, limits), spans)
    if rows > 1:
        shape = mixed_shape(rows, limits)
        chunk = Span(context, min(max(live // 2, 2), longest - context))
        short = [Span(context // 9, 1), Span(context // 4, min(3, longest // 2))]
        yield Step(trial, "a mixed step", shape, _fit([chunk, *short], live, shape, longest))


def whole_steps(trial: Trial) -> Iterator[Step]:
    """For an op whose spans are whole sequences."""
    shape, longest = mixed_shape(trial.rows, trial.limits), trial.limits.max_model_len
    shares = shape.spans > 1 and min(trial.rows, longest) > _SHARED_SEQUENCE
    first = [Span(0, _SHARED_SEQUENCE)] * shares
    spans = _fit(first, trial.rows, shape, longest)
    yield Step(trial, "whole sequences", shape, spans, shares * _SHARED_SEQUENCE)


def _fit(first: Sequence[Span], tokens: int, shape: Shape, longest: int) -> list[Span]:
    """As much of `first`, and then of new prompts, as there is room for."""
    spans: list[Span] = []
    for start, length in itertools.chain(first, itertools.repeat(Span(0, longest))):
        if not tokens or len(spans) == shape.spans:
            break
        spans.append(Span(start, min(length, tokens)))
        tokens -= spans[-1].length
    return spans
