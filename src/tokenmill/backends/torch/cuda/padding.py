"""A batch as the device takes it: of a fixed shape, and with only the block tables in use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, ForwardBatch, Ints
from tokenmill.config.sections import BLOCK_SIZE, StepLimits

_FIELDS = 8
"""Those of `ForwardBatch`, less the tables."""


class Shape(NamedTuple):
    tokens: int
    spans: int
    """Equal to `tokens` only if no span has several, as the attention kernel requires."""
    rows: int

    @classmethod
    def of(cls, batch: ForwardBatch[Ints]) -> "Shape":
        return cls(len(batch.token_ids), len(batch.span_tables), len(batch.logit_rows))

    @classmethod
    def decoding(cls, tokens: int, limits: StepLimits) -> "Shape":
        """Holds any step of up to this many spans of one token."""
        return cls(tokens, tokens, min(tokens, limits.max_logit_rows))

    @classmethod
    def mixed(cls, tokens: int, limits: StepLimits) -> "Shape":
        """Holds any other step of up to this many tokens."""
        spans = max(min(tokens - 1, limits.max_num_seqs), 1)
        return cls(tokens, spans, min(tokens, limits.max_logit_rows))


def blank_fields(shape: Shape) -> Ints:
    """All padding: tokens in no span, which reach neither the cache nor an adapter."""
    fields = np.zeros((_FIELDS, shape.tokens // 4 * 4 + 4), np.int32)  # rows align to 16 bytes
    fields[3] = fields[7] = NONE
    return fields


def pad(batch: ForwardBatch[Ints], shape: Shape) -> tuple[Ints, Ints]:
    """The fields, a row each, and a block table for each span."""
    fields = blank_fields(shape)
    tokens, spans, rows = Shape.of(batch)
    fields[:4, :tokens] = batch.token_ids, batch.positions, batch.token_types, batch.token_slots
    fields[4, :spans] = batch.span_offsets[:-1]
    fields[4, spans:] = tokens
    fields[5, :spans] = np.arange(spans)
    fields[6:, :rows] = batch.logit_rows, batch.logit_slots
    columns = int(batch.positions.max()) // BLOCK_SIZE + 1
    return fields, batch.block_tables[:, batch.span_tables, :columns]


def view_batch(fields: Tensor, tables: Tensor, shape: Shape) -> ForwardBatch[Tensor]:
    tokens, spans, rows = shape
    ids, positions, types, slots = fields[:4, :tokens].unbind()
    return ForwardBatch(
        token_ids=ids,
        positions=positions,
        token_types=types,
        token_slots=slots,
        span_offsets=fields[4, : spans + 1],
        span_tables=fields[5, :spans],
        block_tables=tables,
        logit_rows=fields[6, :rows],
        logit_slots=fields[7, :rows],
    )


class FixedInputs:
    """A model's inputs at addresses that never change. They start as padding."""

    def __init__(
        self, shapes: Sequence[Shape], limits: StepLimits, width: int, like: Tensor
    ) -> None:
        """`width` is that of the hidden input, or 0, and `like` has its type and device."""
        largest = max(shapes)
        columns = limits.table_width
        self._fields = torch.from_numpy(blank_fields(largest)).to(like.device)
        self._tables = self._fields.new_zeros(limits.num_groups, limits.max_num_seqs, columns)
        self._hidden = like.new_zeros(largest.tokens, width) if width else None

    def view(self, shape: Shape) -> tuple[ForwardBatch[Tensor], Tensor | None]:
        hidden = None if self._hidden is None else self._hidden[: shape.tokens]
        return view_batch(self._fields, self._tables, shape), hidden

    def fill(self, fields: Tensor, tables: Tensor, hidden: Tensor | None) -> None:
        self._fields[:, : fields.shape[1]].copy_(fields)
        self._tables[:, : tables.shape[1], : tables.shape[2]].copy_(tables)
        if self._hidden is not None and hidden is not None:
            self._hidden[: hidden.shape[0]].copy_(hidden)
