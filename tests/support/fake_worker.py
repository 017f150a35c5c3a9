"""The real worker on a runner with no model, which checks every plan and every cache slot."""

import pickle
import random
import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from types import MappingProxyType

import numpy as np

from tokenmill.backends.batch import (
    MEDIA_EMBEDDINGS,
    MEDIA_ENDS,
    MEDIA_ROWS,
    NONE,
    STATE_SOURCES,
    STATE_TARGETS,
    USES_LONG_ROPE,
    SamplerOutput,
)
from tokenmill.backends.noise import noise_key
from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.request import EngineRequest
from tokenmill.messages.scores import TokenScore
from tokenmill.messages.step import StepPlan
from tokenmill.messages.transfer import KVConnectorOutput
from tokenmill.worker.media import MediaEmbeddings
from tokenmill.worker.table import RequestTable
from tokenmill.worker.worker import Worker

VOCAB_SIZE = 5


def draw(state: bytes, key: int) -> int:
    return zlib.crc32(state + key.to_bytes(8, "little")) % VOCAB_SIZE


def logprob(state: bytes) -> float:
    return -float(zlib.crc32(state) % 2**20)


def embeddings_of(media) -> list[int]:
    """No text has these tokens."""
    return [VOCAB_SIZE + 20 * media.digest[0] + row for row in range(media.num_tokens)]


class FakeTower:
    widths = MappingProxyType({MEDIA_EMBEDDINGS: 1})

    def encode(self, media):
        assert len(media.data), "pixels travel with the plan that encodes them"
        return {MEDIA_EMBEDDINGS: np.array(embeddings_of(media), np.float32)[:, None]}


class Oracle:
    """What a request gets, worked out with no engine."""

    def __init__(self, request: EngineRequest, long_after: int | None = None) -> None:
        self._request, self._long_after = request, long_after or 2**31

    def next_token(self, tokens: Sequence[int]) -> int:
        key = noise_key(self._request.sampling.seed, len(tokens))
        return draw(self._state(tokens), key)

    def score(self, tokens: Sequence[int], token: int) -> TokenScore:
        return TokenScore(token, logprob(self._state(tokens)), 0, ())

    def _state(self, tokens: Sequence[int]) -> bytes:
        adapter = self._request.adapter
        uses_long_rope = max(len(tokens), len(self._request.prompt)) > self._long_after
        inputs = list(tokens)
        for placed in self._request.media:
            inputs[placed.start : placed.end] = embeddings_of(placed.media)
        return (adapter.digest if adapter else b"-") + bytes(
            [uses_long_rope, *inputs[: len(tokens)]]
        )


class FakeRunner:
    """A slot holds its group, and the adapter, the token type and the whole prefix of its token."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.num_computed = 0
        self._config = config
        self._blocks = defaultdict(dict)
        self._adapters = {NONE: b"-"}
        self._drawn = None

    def run(self, batch, draws, hidden=None):
        states = self._compute(batch)
        self._drawn = drawn = SamplerOutput.blank(draws)
        for row, index in enumerate(batch.logit_rows):
            target = draws.targets[row]
            drawn.token_ids[row] = (
                draw(states[index], int(draws.noise_keys[row])) if target == NONE else target
            )
            drawn.logprobs[row] = logprob(states[index])
        return lambda: drawn

    def load_adapter(self, slot, adapter):
        assert 0 <= slot < self._config.num_adapter_slots
        self._adapters[slot] = adapter.digest

    def copy_block(self, source, target):
        self._blocks[target] = dict(self._blocks[source])

    def read_blocks(self, blocks):
        return [pickle.dumps(self._blocks[block]) for block in blocks]

    def write_blocks(self, blocks, data):
        self._blocks.update(zip(blocks, map(pickle.loads, data), strict=True))

    def _compute(self, batch):
        config, limits = self._config, self._config.limits
        assert len(batch.token_ids) <= limits.max_num_batched_tokens
        assert len(batch.logit_rows) <= limits.max_logit_rows
        self.num_computed += len(batch.token_ids)
        states, written, reads = [], set(), []
        inputs = batch.token_ids.copy()
        if config.media:
            rows = batch.arrays[MEDIA_ROWS.name]
            inputs[rows != NONE] = batch.arrays[MEDIA_EMBEDDINGS][rows[rows != NONE], 0]
        for row, (first, stop) in zip(batch.span_tables, pairwise(batch.span_offsets), strict=True):
            assert first < stop
            tables = batch.block_tables[:, row].tolist()
            start, end = int(batch.positions[first]), int(batch.positions[stop - 1]) + 1
            head = self._adapters[batch.lora_slots[first]] + bytes([batch.token_types[first]])
            state = self._slot(tables[0], start - 1)[1] if start else head
            assert state[:2] == head
            assert not config.whole_tokens or batch.arrays[MEDIA_ENDS.name][first:stop].max() <= end
            for position, token in enumerate(inputs[first:stop].tolist(), start):
                state += bytes([token if token >= 0 else self._drawn.token_ids[~token]])
                states.append(state)
                for group, table in enumerate(tables):
                    index, offset = divmod(position, config.block_size)
                    assert 0 <= table[index] < config.num_blocks
                    assert (table[index], offset) not in written
                    written.add((table[index], offset))
                    self._blocks[table[index]][offset] = group, state
            reads.append((tables, start, end, state))
        for tables, start, end, state in reads:
            for group, window in enumerate(config.rules.windows):
                for position in range(max(0, start + 1 - window) if window else 0, end):
                    assert self._slot(tables[group], position) == (group, state[: position + 3])
        if config.rules.is_recurrent:
            self._move_states(batch, states)
        return states

    def _move_states(self, batch, states):
        """A slot holds the whole prefix too. Spans run at once, so none may touch another's."""
        sources, targets = (batch.arrays[i.name].tolist() for i in (STATE_SOURCES, STATE_TARGETS))
        spans = list(zip(sources, pairwise(batch.span_offsets), strict=True))
        for source, (first, stop) in spans:
            assert (source == NONE) == (batch.positions[first] == 0)
            if source != NONE:
                assert self._state(source) == states[first][:-1]
                assert source not in targets[:first] + targets[stop:]
        written = {slot: state for slot, state in zip(targets, states, strict=True) if slot != NONE}
        assert len(written) == len(targets) - targets.count(NONE)
        for slot, state in written.items():
            assert 0 <= slot < self._config.limits.num_state_slots
            for part in self._parts(slot):
                self._blocks[part] = {"state": state}

    def _state(self, slot):
        (state,) = {self._blocks[part]["state"] for part in self._parts(slot)}
        return state

    def _parts(self, slot):
        """The blocks that a connector takes a slot for."""
        count = self._config.limits.blocks_per_state
        first = self._config.num_blocks + slot * count
        return range(first, first + count)

    def _slot(self, table, position):
        index, offset = divmod(position, self._config.block_size)
        return self._blocks[table[index]][offset]


def fake_inputs(config: SchedulerConfig):
    states = [STATE_SOURCES, STATE_TARGETS] * config.rules.is_recurrent
    return [USES_LONG_ROPE, *states, *[MEDIA_ENDS] * bool(config.whole_tokens)]


class FakeWorker(Worker):
    def __init__(self, config: SchedulerConfig, *, store=None, **options) -> None:
        self.runner = FakeRunner(config)
        table = RequestTable(len(config.rules.windows), config.limits.max_num_seqs, 64)
        connector = store and store.attach(self.runner)
        if config.media:
            options["media"] = MediaEmbeddings(FakeTower())
        super().__init__(self.runner, table, fake_inputs(config), connector=connector, **options)
        self.held = set()

    def begin(self, plan: StepPlan, incoming=None):
        self.held -= set(plan.releases)
        for admission in plan.admissions:
            assert admission.request.id not in self.held
            assert admission.request.adapter is None, "weights travel once, with their slot"
            assert not any(len(placed.media.data) for placed in admission.request.media)
            self.held.add(admission.request.id)
        assert len({span.request_id for span in plan.spans}) == len(plan.spans)
        return super().begin(plan, incoming)


class FakeStore:
    """Both sides of a connector that is slow, and loses blocks."""

    def __init__(self, rng: random.Random, *, loss=0.0, holds_replies=False) -> None:
        self.entries, self.holds_replies = {}, holds_replies
        self._rng, self._loss, self._pending = rng, loss, []

    def should_load(self, num_tokens):
        return True

    should_save = should_load

    def attach(self, blocks):
        self._blocks = blocks
        return self

    def start(self, transfers):
        for transfer in transfers:
            saving = transfer.direction == "save"
            self._pending.append((transfer, saving and self._blocks.read_blocks(transfer.blocks)))

    def poll(self, timeout):
        finished, failed = [], []
        while self._pending and self._rng.random() < 0.5:
            transfer, data = self._pending.pop(self._rng.randrange(len(self._pending)))
            count = 0
            for block, name in zip(transfer.blocks, transfer.hashes, strict=True):
                if self._rng.random() < self._loss or not (data or name in self.entries):
                    break
                if data:
                    self.entries[name] = data[count]
                else:
                    self._blocks.write_blocks([block], [self.entries[name]])
                count += 1
            if count == len(transfer.blocks):
                finished.append(transfer.id)
            else:
                failed.append((transfer.id, count))
        return KVConnectorOutput(tuple(finished), tuple(failed))


class EagerSpeculator:
    """Sends every guess, whatever it costs."""

    def __init__(self, rng, oracles) -> None:
        self._rng, self._oracles, self._tokens = rng, oracles, {}

    def follow(self, plan: StepPlan):
        for request, output, *_ in plan.admissions:
            self._tokens[request.id] = [*request.prompt, *output]
        return [self._tokens[span.request_id] for span in plan.spans]

    def add_drafts(self, plan, contexts, result, seconds, is_overtaken):
        result.holds_plans = self._rng.random() < 0.2
        for span, tokens, token_ids in zip(plan.spans, contexts, result.token_ids, strict=True):
            tokens += token_ids
            drafts = []
            for _ in range(self._rng.choice([0, *range(6)]) if token_ids else 0):
                token = self._oracles[span.request_id].next_token(tokens + drafts)
                drafts.append((token + (self._rng.random() < 0.3)) % VOCAB_SIZE)
            if drafts:
                result.drafts[span.request_id] = tuple(drafts)
