"""A worker with no model, which checks every plan and what each cache slot holds."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.request import EngineRequest, RequestId, TokenScore
from tokenmill.messages.step import Span, SpanResult, StepPlan, StepResult

VOCAB_SIZE = 5


def next_token(prefix: Sequence[int], seed: int) -> int:
    return zlib.crc32(bytes([seed, *prefix])) % VOCAB_SIZE


def score(prefix: Sequence[int], token: int) -> TokenScore:
    return TokenScore(token, -float(zlib.crc32(bytes(prefix))), len(prefix), ())


@dataclass
class _Row:
    request: EngineRequest
    tokens: list[int]
    table: list[int] = field(default_factory=list)
    cursor: int | None = None


class FakeWorker:
    """A slot holds the salt and the whole prefix that was computed into it."""

    def __init__(self, config: SchedulerConfig, tokens_per_draw: int = 1) -> None:
        self.rows: dict[RequestId, _Row] = {}
        self.num_computed = 0
        self._config = config
        self._tokens_per_draw = tokens_per_draw
        self._slots: dict[tuple[int, int], tuple[str, bytes]] = {}

    def execute(self, plan: StepPlan) -> StepResult:
        for request_id in plan.releases:
            del self.rows[request_id]
        for request, output in plan.admissions:
            assert request.id not in self.rows
            self.rows[request.id] = _Row(request, [*request.prompt, *output])

        for source, target in plan.copies:
            for offset in range(self._config.block_size):
                self._slots[target, offset] = self._slots[source, offset]

        limits, spans = self._config.limits, plan.spans
        assert sorted(span.request_id for span in spans) == sorted(self.rows), "one span each"
        assert len(self.rows) <= limits.max_num_seqs
        assert sum(span.end - span.start for span in spans) <= limits.max_num_batched_tokens
        assert sum(len(span.scored) + span.samples for span in spans) <= limits.max_logit_rows

        written = [slot for span in spans for slot in self._write(span)]
        assert len(set(written)) == len(written)
        self.num_computed += len(written)
        return StepResult(tuple(map(self._attend, spans)))

    def held_blocks(self) -> set[int]:
        return {block for row in self.rows.values() for block in row.table}

    def _slot(self, row: _Row, position: int) -> tuple[int, int]:
        index, offset = divmod(position, self._config.block_size)
        assert 0 <= row.table[index] < self._config.num_blocks
        return row.table[index], offset

    def _write(self, span: Span) -> list[tuple[int, int]]:
        row = self.rows[span.request_id]
        assert span.start < span.end <= len(row.tokens)
        assert row.cursor in (None, span.start)
        row.cursor = span.end
        row.table += span.new_blocks
        slots = [self._slot(row, position) for position in range(span.start, span.end)]
        for length, slot in enumerate(slots, span.start + 1):
            self._slots[slot] = row.request.cache_salt, bytes(row.tokens[:length])
        return slots

    def _attend(self, span: Span) -> SpanResult:
        row = self.rows[span.request_id]
        request, tokens = row.request, row.tokens
        for position in range(span.end):
            expected = request.cache_salt, bytes(tokens[: position + 1])
            assert self._slots[self._slot(row, position)] == expected
        assert all(span.start <= position < span.end for position in span.scored)
        prompt_scores = [score(tokens[: p + 1], request.prompt[p + 1]) for p in span.scored]

        drawn, scores = [], []
        if span.samples:
            assert span.end == len(tokens)
            for _ in range(self._tokens_per_draw):
                drawn.append(next_token(tokens, request.sampling.seed))
                if request.logprobs is not None:
                    scores.append(score(tokens, drawn[-1]))
                tokens.append(drawn[-1])
        return SpanResult(tuple(drawn), tuple(scores), tuple(prompt_scores))
