"""Drives either llama.cpp as its server does: request `i` keeps its KV entries in slot `i`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from benchmarks.job import Batch, Job, common_length

MAX_ROWS = 2048
"""The most rows of one call: both libraries' default for `n_batch`."""
_MIN_CONTEXT = 256
"""Room for the warm-up."""


class Row(NamedTuple):
    token: int
    position: int
    slot: int
    draws: bool


class Slots(Protocol):
    version: str
    is_unified: bool
    is_recurrent: bool
    """If so, a slot can be continued or emptied, but not cut short."""

    def decode(self, rows: Sequence[Row]) -> list[int]:
        """Compute the rows, and give the greedy next token of each one that draws."""

    def truncate(self, slot: int, length: int) -> None: ...

    def copy(self, source: int, target: int) -> None:
        """All of one slot into an empty one."""


def num_slots(job: Job) -> int:
    return max(len(batch.prompts) for batch in job.batches)


def cache_tokens(job: Job, *, is_unified: bool) -> int:
    """The size of the one cache, or of each slot's. It is tight, because all of it is touched."""
    needs = (
        sum(batch.lengths) - (len(batch.prompts) - 1) * common_length(batch.prompts)
        if is_unified
        else max(batch.lengths)
        for batch in job.batches
    )
    return max(_MIN_CONTEXT, *needs)


class SlotRunner:
    """A slot keeps what its next prompt starts with, and a common prefix is computed once."""

    def __init__(self, slots: Slots) -> None:
        self.version, self.prompt_tokens = slots.version, 0
        self._slots = slots
        self._sequences: list[list[int]] = []
        """By slot. The last token of each has been drawn, and is not in the cache."""

    def generate(self, batch: Batch) -> list[list[int]]:
        prompts, every_slot = batch.prompts, range(len(batch.prompts))
        starts = self._reuse(prompts)
        self.prompt_tokens += sum(map(len, prompts)) - sum(starts)
        spans = [[(i, at) for at in range(starts[i], len(prompts[i]))] for i in every_slot]
        # Split caches and recurrent layers take equal shares of each sequence at a time, which
        # would cut ragged prompts into many small steps. ik_llama.cpp's would be single tokens.
        if self._slots.is_unified and not self._slots.is_recurrent:
            spans = [[place for span in spans for place in span]]
        for span in spans:
            self._compute(span)
        for step in range(1, max(batch.output_lens)):
            live = [i for i in every_slot if step < batch.output_lens[i]]
            self._compute((i, len(self._sequences[i]) - 1) for i in live)
        return [self._sequences[i][len(prompts[i]) :] for i in every_slot]

    def _reuse(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Give each slot as much of its prompt as can be had, and say how much that is."""
        kept = [0] * max(len(prompts), len(self._sequences))
        for slot, pair in enumerate(zip(self._sequences, prompts, strict=False)):
            kept[slot] = self._keepable(slot, common_length(pair))
        shared = common_length(prompts)
        lacking = [slot for slot in range(1, len(prompts)) if kept[slot] < shared]
        if lacking:
            kept[0] = self._keepable(0, min(kept[0], shared))
        for slot in range(len(self._sequences)):
            self._slots.truncate(slot, 0 if slot in lacking else kept[slot])
        self._sequences = [list(prompt) for prompt in prompts]
        if lacking:
            self.prompt_tokens += shared - kept[0]
            self._compute((0, position) for position in range(kept[0], shared))
            for slot in lacking:
                self._slots.copy(0, slot)
                kept[0] = kept[slot] = shared
        return kept[: len(prompts)]

    def _keepable(self, slot: int, length: int) -> int:
        """No workload needs a slot cut short, so llama-server's checkpoints would only cost."""
        is_cut = bool(length) and length < len(self._sequences[slot]) - 1
        return 0 if is_cut and self._slots.is_recurrent else length

    def _compute(self, places: Iterable[tuple[int, int]]) -> None:
        """Run (slot, position) pairs. A sequence's last position draws its next token."""
        sequences = self._sequences
        rows = [Row(sequences[i][at], at, i, at == len(sequences[i]) - 1) for i, at in places]
        for first in range(0, len(rows), MAX_ROWS):
            part = rows[first : first + MAX_ROWS]
            drawing = [row.slot for row in part if row.draws]
            for slot, token in zip(drawing, self._slots.decode(part), strict=True):
                sequences[slot].append(token)
