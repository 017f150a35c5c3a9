"""Flattens a step's spans into the arrays that a backend takes."""

from array import array

import numpy as np

from tokenmill.backends.batch import NONE, Draws, ForwardBatch, Ints
from tokenmill.backends.noise import noise_key
from tokenmill.messages.step import Span, TokenMask
from tokenmill.worker.table import Entry

_NO_MASKS = np.zeros((0, 0), np.uint32)
_COLDEST = 1e-30
"""A temperature below this would not survive as a float32, and draws the same as this one."""


class BatchBuilder:
    """Rows of logits come in the order of the spans, a span's scored rows before its drawn one."""

    def __init__(self) -> None:
        self._token_ids: list[int] = []
        self._positions: list[int] = []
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

    def add(self, entry: Entry, span: Span, mask: TokenMask | None) -> None:
        index_of_position = len(self._token_ids) - span.start
        self._token_ids += entry.tokens[span.start : span.end]
        self._positions += range(span.start, span.end)
        self._span_offsets.append(len(self._token_ids))
        self._span_tables.append(entry.row)
        for position in span.scored:
            self._score(index_of_position + position, entry, entry.tokens[position + 1])
        if span.samples:
            self._draw(len(self._token_ids) - 1, entry, span.end, mask)

    def build(self, block_tables: Ints) -> tuple[ForwardBatch[Ints], Draws]:
        ints = np.array(self._ints, np.int32).reshape(-1, 5).T.copy()
        floats = np.array(self._floats, np.float32).reshape(-1, 3).T.copy()
        batch = ForwardBatch(
            token_ids=np.array(self._token_ids, np.int32),
            positions=np.array(self._positions, np.int32),
            span_offsets=np.array(self._span_offsets, np.int32),
            span_tables=np.array(self._span_tables, np.int32),
            block_tables=block_tables,
            logit_rows=ints[0],
        )
        draws = Draws(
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
        return batch, draws

    def _score(self, index: int, entry: Entry, target: int) -> None:
        self._ints.append((index, target, entry.request.prompt_logprobs or 0, 0, NONE))
        self._floats.append((0.0, 0.0, 1.0))
        self._noise_keys.append(0)
        self._edit_offsets.append(len(self._edit_tokens))

    def _draw(self, index: int, entry: Entry, position: int, mask: TokenMask | None) -> None:
        sampling, logprobs = entry.request.sampling, entry.request.logprobs
        mask_row = NONE
        if mask is not None:
            mask_row = len(self._masks)
            self._masks.append(mask)
        num_top = NONE if logprobs is None else logprobs
        self._ints.append((index, NONE, num_top, min(sampling.top_k, 2**31 - 1), mask_row))
        temperature = sampling.temperature and min(max(sampling.temperature, _COLDEST), 1e30)
        self._floats.append((temperature, sampling.min_p, sampling.top_p))
        self._noise_keys.append(noise_key(sampling.seed, position) if temperature else 0)
        entry.edits.append_to(self._edit_tokens, self._edit_values)
        self._edit_offsets.append(len(self._edit_tokens))
