"""On the native kernels, a row's bits depend on nothing but its own sequence and adapter."""

import itertools

import numpy as np
import pytest

from tests.backends.op_suites import CAUSAL, adapted, attention, experts, mixture, unit_inputs
from tests.support.ops import (
    NATIVE_CACHES,
    NATIVE_FORMATS,
    NUM_BLOCKS,
    Subject,
    linear,
    make_adapter,
    make_batch,
    normal,
    projection,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.batch import NONE
from tokenmill.backends.ops import AttentionSpec, NormSpec, Projection
from tokenmill.config.sections import BLOCK_SIZE, AdapterLimits

pytestmark = pytest.mark.usefixtures("instruction_set")
NATIVE = Subject()


@pytest.fixture(params=NATIVE_FORMATS)
def subject(request):
    return NATIVE_FORMATS[request.param]


@pytest.fixture(params=NATIVE_CACHES)
def cached(request):
    return NATIVE_CACHES[request.param]


def spoil(runner, blocks):
    """Fills them with NaN, so that reading a slot that must not be read shows."""
    runner.write_blocks(blocks, np.full_like(runner.read_blocks(blocks), 0xFF))


def assert_rows_stand_alone(subject, build, x):
    whole = subject.start(build, x.shape[1], num_threads=3).forward(tokens(len(x)), x)
    runner = subject.start(build, x.shape[1], num_threads=1)
    for count in range(1, 15):
        assert runner.forward(tokens(count), x[-count:]).tobytes() == whole[-count:].tobytes()


def test_a_product_for_any_rows_and_threads(subject):
    part = projection(weights(40, 3000), bias=True)
    build = linear(lambda ops: ops.linear(part, activation="gelu"))
    assert_rows_stand_alone(subject, build, normal(400, 3000))


def test_a_product_and_an_embedding_in_any_number_of_planes(subject, monkeypatch):
    table = stored(weights(70, 300))

    def build(ops):
        embed, head = ops.embedding(table), ops.head(Projection(table))
        return lambda batch, _: head(embed(batch.token_ids), batch.lora_slots)

    results, layouts = set(), set()
    for planes in "1248":
        monkeypatch.setenv("TOKENMILL_CPU_PLANES", planes)
        backend, runner = subject._start(build, 0, (), None, {})
        results.add(runner.forward(make_batch((0, 0, 9), token_ids=range(61, 70)), None).tobytes())
        layouts.add(b"".join(part.tobytes() for w in backend.weights for part in w.memory))
    assert (len(results), len(layouts), len(set(map(len, layouts)))) == (1, 4, 1)


def test_experts_for_any_rows_and_threads(subject):
    assert_rows_stand_alone(subject, mixture(experts(5, 3, 70, 45)), unit_inputs(400, 70))


@pytest.mark.parametrize("kind", ["parts", "gated"])
def test_a_row_with_any_neighbours_and_in_any_slot(subject, kind):
    build, parts = adapted(kind, 50)
    adapters = [make_adapter(rank, *parts, seed=rank) for rank in (20, 1, 8)]
    x = unit_inputs(40, 50)
    slots = np.random.default_rng(0).integers(NONE, 3, len(x))
    crowd = subject.start(build, 50, adapters=AdapterLimits(3, 64), num_threads=3)
    for slot, adapter in enumerate(adapters):
        crowd.load_adapter(slot, adapter)
    together = crowd.forward(make_batch(*[(0, 0, 1)] * len(x), slots=slots), x)

    base = subject.start(build, 50, num_threads=1)
    lone = subject.start(build, 50, adapters=AdapterLimits(1, 20), num_threads=1)
    for row, slot in enumerate(slots):
        if slot == NONE:
            alone = base.forward(tokens(1), x[row, None])
        else:
            lone.load_adapter(0, adapters[slot])
            alone = lone.forward(make_batch((0, 0, 1), slots=[0]), x[row, None])
        assert alone.tobytes() == together[row].tobytes()


def test_adapters_in_a_batch_of_several_bands():
    build, parts = adapted("odd parts", 1200)
    runner = NATIVE_FORMATS["float32"].start(build, 1200, adapters=AdapterLimits(2, 4))
    for slot in range(2):
        runner.load_adapter(slot, make_adapter(4, *parts, seed=slot))
    x, slots = normal(600, 1200), np.random.default_rng(0).integers(NONE, 2, 600)
    whole = runner.forward(make_batch(*[(0, 0, 1)] * 600, slots=slots), x)
    for start in range(0, 600, 50):
        rows = slice(start, start + 50)
        some = runner.forward(make_batch(*[(0, 0, 1)] * 50, slots=slots[rows]), x[rows])
        assert some.tobytes() == whole[rows].tobytes()


@pytest.mark.parametrize("case", CAUSAL)
def test_attention_for_any_chunks_threads_and_contents_of_unseen_blocks(cached, case):
    spec, pairs = CAUSAL[case]
    piece = attention(spec, pairs)
    qkv = normal(400, piece[1])
    whole = cached.start(*piece, num_threads=1).forward(tokens(400), qkv)
    runner = cached.start(*piece, num_threads=3)
    spoil(runner, range(NUM_BLOCKS))
    ends = [0, 1, 3, 50, 127, 128, 129, 260, 261, 263, 383, 386, 390, 391, 399, 400]
    for start, end in itertools.pairwise(ends):
        batch = make_batch((1, start, end))
        unseen = max(start - (spec.window or start + 1) + 1, 0) // BLOCK_SIZE
        spoil(runner, batch.block_tables[0, 1, :unseen].tolist())
        assert runner.forward(batch, qkv[start:end]).tobytes() == whole[start:end].tobytes()


@pytest.mark.parametrize("threads", [1, 9])
@pytest.mark.parametrize("case", ["15 of 64", "2 of 128", "soft cap", "window of 263"])
def test_sequences_that_share_a_prefix_have_the_bits_that_they_have_alone(cached, case, threads):
    """They share three tiles and a bit, then two, and then none. Some end within what is shared."""
    piece = attention(*CAUSAL[case])
    lengths, shared = [520, 410, 300, 260], [0, 400, 256, 0]
    runner = cached.start(*piece, num_threads=threads)
    spoil(runner, range(NUM_BLOCKS))
    tables = tokens(1).block_tables
    for table in range(1, 4):
        blocks = shared[table] // BLOCK_SIZE
        tables[0, table, :blocks] = tables[0, table - 1, :blocks]

    def forward(spans):
        batch = make_batch(*spans)
        batch.block_tables[:] = tables
        rows = [inputs[table][start:end] for table, start, end in spans]
        return runner.forward(batch, np.vstack(rows))

    inputs, whole = [normal(n, piece[1], seed=seed) for seed, n in enumerate(lengths)], []
    for table, length in enumerate(lengths):
        inputs[table][: shared[table]] = inputs[table - 1][: shared[table]]
        whole.append(forward([(table, 0, length)]))
    for spans in (
        [(0, 519, 520), (1, 409, 410), (2, 299, 300), (3, 259, 260)],
        [(2, 256, 257), (1, 400, 403), (0, 510, 514)],
        [(0, 130, 131), (1, 405, 406), (0, 383, 385), (2, 298, 300)],
    ):
        expected = np.vstack([whole[table][start:end] for table, start, end in spans])
        assert forward(spans).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("shared_blocks", "tasks"), [(7, 4), (8, 1)])
def test_sequences_that_share_a_whole_tile_are_one_task(shared_blocks, tasks):
    build, width, caches = attention(*CAUSAL["soft cap"])
    backend, runner = NATIVE._start(build, width, caches, None, {"num_threads": 1})
    batch = make_batch(*[(table, 200, 201) for table in range(4)])
    batch.block_tables[0, :, :shared_blocks] = batch.block_tables[0, 0, :shared_blocks]
    jobs = backend.device.time_jobs(lambda: runner.forward(batch, normal(4, width)))
    assert [len(chunks) for file, _, chunks in jobs if file.endswith("attention.h")] == [tasks]


def test_a_whole_sequence_with_any_neighbours(cached):
    piece = attention(AttentionSpec(2, 2, 32, 0.2, causal=False), 0)
    qkv = normal(330, piece[1])
    runner = cached.start(*piece, num_threads=3)
    spoil(runner, range(NUM_BLOCKS))
    together = runner.forward(make_batch((0, 0, 7), (1, 0, 300), (2, 0, 23)), qkv)
    for start, end in itertools.pairwise([0, 7, 307, 330]):
        alone = runner.forward(make_batch((3, 0, end - start)), qkv[start:end])
        assert alone.tobytes() == together[start:end].tobytes()


@pytest.mark.parametrize("centered", [False, True])
def test_a_sum_and_its_norm_in_one_stage_or_two(centered):
    spec, x = NormSpec(stored(weights(77)), 1e-5, None, centered), normal(11, 77)

    def fused(ops):
        layer = ops.add_norm(spec, 0.22)
        return lambda batch, x: layer(x, x)[0]

    def second(ops):
        layer = ops.norm(spec)
        return lambda batch, x: layer(x)

    first = NATIVE.start(lambda ops: lambda batch, x: ops.add(x, x, 0.22), 77)
    staged = NATIVE.start(second, 77).forward(tokens(11), first.forward(tokens(11), x))
    assert staged.tobytes() == NATIVE.start(fused, 77).forward(tokens(11), x).tobytes()
