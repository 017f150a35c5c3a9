"""Runs a model's draft head: after each step to fill its cache, and then to propose tokens."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.batch import (
    DRAFT_ROWS,
    MROPE_POSITIONS,
    NONE,
    Array,
    ForwardBatch,
    Input,
    Outputs,
)
from tokenmill.backends.programs import DRAFT, pending_tokens, sampled
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.messages.media import overlapping
from tokenmill.messages.request import RequestId
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import MODEL_PRIORS, Context, Proposal, graded
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.results import Placed
from tokenmill.worker.sampling import SampledLauncher
from tokenmill.worker.table import Entry, RequestTable


@dataclass(slots=True)
class _Sequence:
    entry: Entry
    row_of_position: int
    """Add a position for its row among the model's hidden states."""
    draft_row: int = NONE
    """Its row in the head's latest run."""
    ready: deque[Proposal] = field(default_factory=deque)
    """Computed ahead, and not yet asked for."""


class HeadProposer:
    """On a device that overlaps steps, it queues several rounds before it reads any: as many as
    were lately asked for. Each round takes its token and its state from the one before there."""

    priors = MODEL_PRIORS
    runs_on_device = True

    def __init__(
        self,
        launcher: SampledLauncher,
        table: RequestTable,
        inputs: Sequence[Input],
        max_drafts: int,
        overlaps: bool,
    ) -> None:
        """`inputs` are the model's."""
        self._inputs = [given for given in inputs if given in MROPE_POSITIONS]
        self._launcher, self._table, self._overlaps = launcher, table, overlaps
        self._num_wanted = max_drafts
        self._num_asked = 0
        """The calls of `propose` since the latest step."""
        self._sequences: dict[RequestId, _Sequence] = {}
        self._costs = StepCosts()

    def extend(
        self, batch: ForwardBatch[Array], placed: Iterable[Placed], run: Callable[[], Outputs]
    ) -> None:
        """Queue the head behind the model's `run`, on the same positions with the next tokens.

        After a sampled row, that is its sample. So it need not wait to learn which drafts hold.
        """
        if self._num_asked:
            self._num_wanted, self._num_asked = max(self._num_asked, self._num_wanted - 1), 0
        self._sequences.clear()
        token_ids, pending = np.roll(batch.token_ids, -1), pending_tokens(run, self._overlaps)
        for (request, span, rows), first in zip(placed, batch.span_offsets.tolist(), strict=False):
            entry, row_of_position = self._table.entry(request.id), int(first) - span.start
            self._sequences[request.id] = _Sequence(entry, row_of_position)
            # As in the batch, a position of an image has the id 0.
            is_media = any(overlapping(request.media, span.end, span.end + 1))
            is_known = span.end < len(entry.tokens) and not is_media
            token_ids[row_of_position + span.end - 1] = entry.tokens[span.end] if is_known else 0
            for row in rows:
                token_ids[batch.logit_rows[row]] = pending(row)
        no_rows = np.zeros(0, np.int32)
        changed = {
            "token_ids": token_ids,
            "lora_slots": np.full_like(token_ids, NONE),
            "logit_rows": no_rows,
            "logit_slots": no_rows,
            DRAFT_ROWS: np.arange(len(token_ids), dtype=np.int32),
        }
        self._launcher.launch(DRAFT, ForwardBatch(**{**batch.arrays, **changed}))

    def propose(self, contexts: Sequence[Context]) -> list[Proposal | None]:
        queues = [self._sequences[context.request.id].ready for context in contexts]
        if not any(queues):
            num_rounds = max(1, self._num_wanted - self._num_asked) if self._overlaps else 1
            self._run_rounds(contexts, num_rounds)
        self._num_asked += 1
        return [ready.popleft() if ready else None for ready in queues]

    def round_cost(self, count: int) -> float:
        return self._costs(count)

    def catch_up_cost(self, context: Context) -> float:
        return 0.0

    def release(self, request_id: RequestId) -> None:
        self._sequences.pop(request_id, None)

    def reset(self) -> None:
        self._sequences.clear()

    def close(self) -> None:
        """The head is part of the model."""

    def _run_rounds(self, contexts: Sequence[Context], count: int) -> None:
        started = time.perf_counter()
        rounds: list[tuple[Sequence[Context], Callable[[], Outputs]]] = []
        for ahead in range(count):
            if not (contexts := [c for c in contexts if self._has_room(c, ahead)]):
                break
            rounds.append((contexts, self._start_round(contexts, ahead)))
        for its_contexts, run in rounds:
            output = sampled(run())
            pairs = zip(output.token_ids.tolist(), output.logprobs.tolist(), strict=True)
            for context, pair in zip(its_contexts, pairs, strict=True):
                self._sequences[context.request.id].ready.append(graded(*pair))
        if rounds:
            self._costs.record(len(rounds[0][0]), (time.perf_counter() - started) / len(rounds))

    def _has_room(self, context: Context, ahead: int) -> bool:
        """The scheduler looks ahead only as far as there are blocks to spare."""
        entry = self._sequences[context.request.id].entry
        return _position(context, ahead) < min(entry.num_blocks) * BLOCK_SIZE

    def _start_round(self, contexts: Sequence[Context], ahead: int) -> Callable[[], Outputs]:
        """The `ahead` rounds before it have not been read, so their tokens are pending."""
        builder, rows = BatchBuilder(self._table, self._inputs, lambda entry: 0), []
        builder.rows.num_top = 0
        for index, context in enumerate(contexts):
            sequence, position = self._sequences[context.request.id], _position(context, ahead)
            entry = sequence.entry
            unsent = [*context.tokens[len(entry.tokens) :], *(p.token for p in context.proposals)]
            builder.add_draft(entry, position, [*unsent, ~sequence.draft_row] if ahead else unsent)
            is_first = sequence.draft_row == NONE
            rows.append(sequence.row_of_position + position if is_first else ~sequence.draft_row)
            sequence.draft_row = index
        arrays = {**builder.build().arrays, DRAFT_ROWS: np.array(rows, np.int32)}
        return self._launcher.start(DRAFT, ForwardBatch(**arrays), builder.rows)({})


def _position(context: Context, ahead: int) -> int:
    """The head's, which is two before that of the token that it guesses."""
    return len(context.tokens) - 2 + len(context.proposals) + ahead
