"""Turns a step's rows of logits into the arrays that a sampler takes."""

from array import array
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tokenmill.backends.backend import Runner
from tokenmill.backends.batch import (
    NONE,
    Array,
    ForwardBatch,
    Outputs,
    Penalties,
    SamplingBatch,
)
from tokenmill.backends.noise import noise_keys
from tokenmill.backends.programs import SplitRunner, launcher
from tokenmill.messages.step import TokenMask
from tokenmill.worker.edits import LogitEdits
from tokenmill.worker.table import Entry, RequestTable

_NO_MASKS = np.zeros((0, 0), np.uint32)
_NO_INTS = np.zeros(0, np.int32)
_NO_EDITS = np.zeros((0, 2), np.float32)
_IN_PROMPT, _IN_REPLY = 1, 2
"""What a token adds to its entry of `Penalties`."""


class LogitRows:
    """A step's rows of logits, each of which scores a given token or samples one."""

    def __init__(self, table: RequestTable) -> None:
        self._table = table
        self.entries: list[Entry] = []
        self.positions: list[int] = []
        """Of the token that each row scores or samples."""
        self.recent: dict[int, Sequence[int]] = {}
        """By row: the tokens between those that its entry has and its position."""
        self.scored: list[range] = []
        """The rows that score a token of the prompt."""
        self.num_top: int | None = None
        """In place of what the requests ask for."""

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, entry: Entry, position: int, recent: Sequence[int] = ()) -> None:
        if recent:
            self.recent[len(self.entries)] = recent
        self.entries.append(entry)
        self.positions.append(position)

    def add_scored(self, entry: Entry, positions: range) -> None:
        self.scored.append(range(len(self.entries), len(self.entries) + len(positions)))
        self.entries += [entry] * len(positions)
        self.positions += positions

    def build(self, counts_on_device: bool) -> tuple[SamplingBatch, Penalties | None]:
        """Without masks. Call it once, since it notes which tokens have been counted."""
        table, count = self._table, len(self.entries)
        rows = np.array([entry.row for entry in self.entries], np.intp)
        num_top, top_ks, has_edits = table.ints.take(rows, axis=1)
        temperatures, min_ps, top_ps = table.floats.take(rows, axis=1)
        targets, mask_rows = np.full((2, count), NONE, np.int32)
        if self.num_top is not None:
            num_top[:] = self.num_top
        for scored in self.scored:
            entry, first = self.entries[scored.start], self.positions[scored.start]
            at = slice(scored.start, scored.stop)
            targets[at] = entry.tokens[first : first + len(scored)]
            num_top[at], temperatures[at], has_edits[at] = entry.request.prompt_logprobs, 0, False
        sampling = SamplingBatch(
            targets,
            num_top,
            noise_keys(table.seed_keys[rows], np.array(self.positions, np.uint64)),
            temperatures,
            min_ps,
            top_ks,
            top_ps,
            np.zeros(count + 1, np.int32),
            _NO_INTS,
            _NO_EDITS,
            mask_rows,
            _NO_MASKS,
        )
        if not (edited := has_edits.nonzero()[0].tolist()):
            return sampling, None
        sampling = self._with_edits(sampling, edited, with_penalties=not counts_on_device)
        return sampling, self._penalties(edited) if counts_on_device else None

    def with_masks(self, sampling: SamplingBatch, masks: Mapping[int, TokenMask]) -> SamplingBatch:
        """`masks` are by row."""
        if not masks:
            return sampling
        sampling.mask_rows[list(masks)] = range(len(masks))
        firsts = np.zeros(len(self), np.int32)
        firsts[list(masks)] = [self.entries[row].request.sampling.first_timestamp for row in masks]
        return sampling._replace(
            masks=np.stack(list(masks.values())),
            first_timestamps=firsts if firsts.any() else _NO_INTS,
        )

    def _with_edits(
        self, sampling: SamplingBatch, edited: Sequence[int], with_penalties: bool
    ) -> SamplingBatch:
        tokens, values, ends = array("i"), array("f"), []
        for row in edited:
            entry = self.entries[row]
            request = entry.request
            edits = entry.edits = entry.edits or LogitEdits(request, with_penalties)
            if with_penalties and request.sampling.penalizes:
                edits.record(entry.tokens[entry.num_counted or len(request.prompt) :])
                entry.num_counted = len(entry.tokens)
                if row in self.recent:  # Only a draft's draft can be pending here.
                    edits = edits.after(token for token in self.recent[row] if token >= 0)
            edits.append_to(tokens, values, self.positions[row])
            ends.append(len(tokens))
        sampling.edit_offsets[1:][edited] = ends
        return sampling._replace(
            edit_offsets=np.maximum.accumulate(sampling.edit_offsets),
            edit_tokens=np.array(tokens, np.int32),
            edit_values=np.array(values, np.float32).reshape(-1, 2),
        )

    def _penalties(self, edited: Sequence[int]) -> Penalties | None:
        """A request's slot is its row of the table."""
        if not (rows := [r for r in edited if self.entries[r].request.sampling.penalizes]):
            return None
        cleared, additions, recent = array("i"), array("i"), array("i")
        own_slots, own_values, ends = [], [], []
        for row in rows:
            entry = self.entries[row]
            slot, prompt, sampling = entry.row, entry.request.prompt, entry.request.sampling
            if not entry.num_counted:
                cleared.append(slot)
                entry.num_counted = len(prompt)
                for token in set(prompt) if sampling.repetition_penalty != 1 else ():
                    additions.extend((slot, token, _IN_PROMPT))
            for token in entry.tokens[entry.num_counted :]:
                additions.extend((slot, token, _IN_REPLY))
            entry.num_counted = len(entry.tokens)
            recent.extend(self.recent.get(row, ()))
            ends.append(len(recent))
            own_slots.append(slot)
            own_values.append(
                (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            )
        slots, values = np.full(len(self), NONE, np.int32), np.zeros((len(self), 3), np.float32)
        offsets = np.zeros(len(self) + 1, np.int32)
        slots[rows], values[rows], offsets[1:][rows] = own_slots, own_values, ends
        return Penalties(
            np.array(cleared, np.int32),
            np.array(additions, np.int32).reshape(-1, 3),
            slots,
            values,
            np.maximum.accumulate(offsets),
            np.array(recent, np.int32),
        )


class SampledLauncher:
    """Starts a program whose logits are sampled, in two halves if the runner can."""

    def __init__(self, runner: Runner) -> None:
        self.launch = launcher(runner)
        self._split = runner if isinstance(runner, SplitRunner) else None
        self.counts_on_device = self._split is not None

    def start(
        self, program: str, batch: ForwardBatch[Array], rows: LogitRows, awaits_masks: bool = False
    ) -> Callable[[Mapping[int, TokenMask]], Callable[[], Outputs]]:
        """Call the result with the masks by row, before anything else is launched."""
        sampling, penalties = rows.build(self.counts_on_device)
        if self._split and (awaits_masks or penalties):
            sample = self._split.launch_forward(program, batch)
            return lambda masks: sample(rows.with_masks(sampling, masks), penalties)
        return lambda masks: self.launch(program, batch, rows.with_masks(sampling, masks))
